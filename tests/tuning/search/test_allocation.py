from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.search.allocation import Allocation
from cbmtune.tuning.search.tasks import TrialResources
from cbmtune.tuning.spec.sweep_spec import Resources

CPUS, GPUS = Cluster(16, 0, 1, True), Cluster(32, 4, 1, False)


def filled(allocation, cluster):
    return allocation.slots(cluster), allocation.share(cluster)


def test_cores_go_to_trials_first_and_then_to_threads():
    assert filled(Allocation(Resources(), 100), CPUS) == (16, TrialResources(1, 0))
    assert filled(Allocation(Resources(), 4), CPUS) == (4, TrialResources(4, 0))
    assert filled(Allocation(Resources(slots=2), 100), CPUS) == (2, TrialResources(8, 0))


def test_gpus_are_shared_by_measured_memory():
    allocation = Allocation(Resources(), 100)
    assert filled(allocation, GPUS) == (4, TrialResources(1, 1))
    allocation.measured(0.05, GPUS, 100)
    assert filled(allocation, GPUS) == (16, TrialResources(1, 0.25))
    allocation.measured(0.3, GPUS, 100)
    assert filled(allocation, GPUS) == (8, TrialResources(1, 0.5))


def test_few_trials_spread_before_they_share():
    allocation = Allocation(Resources(), 7)
    allocation.measured(0.01, GPUS, 7)
    assert filled(allocation, GPUS) == (4, TrialResources(1, 1))


def test_a_given_share_holds_until_memory_runs_out():
    allocation = Allocation(Resources(gpus=0.25), 100)
    allocation.measured(0.01, GPUS, 100)
    shares = [allocation.share(GPUS)]
    while allocation.grow(shares[-1]):
        shares.append(allocation.share(GPUS))
    assert [share.gpus for share in shares] == [0.25, 0.5, 1]


def test_a_trial_never_spans_nodes():
    uneven = Cluster(12, 1, 3, False, each=((0, 0), (6, 1), (6, 0)))
    assert Allocation(Resources(cpus=4, gpus=0), 100).capacity(uneven) == 2
    assert Allocation(Resources(cpus=8, gpus=0), 100).capacity(uneven) == 0
    assert Allocation(Resources(cpus=4, gpus=0.25), 100).capacity(uneven) == 1


def test_an_autoscaling_cluster_is_asked_for_one_slot_more():
    growing = Cluster(32, 4, 1, False, autoscales=True)
    assert Allocation(Resources(), 100).slots(growing) == 5
    assert Allocation(Resources(slots=4), 100).slots(growing) == 4
