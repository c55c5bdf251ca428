from cbmtune.cbm.gpu_probe import Gpu
from cbmtune.cluster.runtime.connect import Cluster
from cbmtune.tuning.search.allocation import Allocation
from cbmtune.tuning.search.tasks import TrialResources
from cbmtune.tuning.spec.sweep_spec import Resources

CPUS, ONE_GPU, GPUS = Cluster(16, 0, 1, True), Cluster(16, 1, 1, True), Cluster(32, 4, 1, False)


def fill(allocation, resources, cluster):
    """How many more such trials start."""
    count = 0
    while allocation.has_room(resources, cluster):
        allocation.take(resources)
        count += 1
    return count


def on_cpus(allocation, cluster):
    resources = allocation.on_cpus(cluster)
    return fill(allocation, resources, cluster), resources.cpus


def test_cores_go_to_trials_first_and_then_to_threads():
    assert on_cpus(Allocation(Resources(), 100), CPUS) == (16, 1)
    assert on_cpus(Allocation(Resources(), 4), CPUS) == (4, 4)
    assert on_cpus(Allocation(Resources(slots=2), 100), CPUS) == (2, 8)


def test_a_gpu_adds_to_what_a_machine_runs():
    allocation = Allocation(Resources(), 100)
    assert on_cpus(allocation, ONE_GPU) == (16, 1)
    assert fill(allocation, allocation.on_gpu(ONE_GPU), ONE_GPU) == 1
    allocation.release(TrialResources(1))
    assert on_cpus(allocation, ONE_GPU) == (0, 1), "the freed core feeds the GPU"


def test_each_kind_of_fit_gets_a_share_from_its_own_memory():
    allocation = Allocation(Resources(), 100)
    allocation.use([Gpu(name="small", bytes=24 * 2**30), Gpu(name="large", bytes=2**37)], GPUS)
    allocation.measured("light", 0.05)
    allocation.measured("heavy", 0.4)
    shares = [allocation.on_gpu(GPUS, kind, 100).gpus for kind in ("light", "heavy", "new")]
    assert shares == [0.25, 1, 0.5]
    assert fill(allocation, allocation.on_gpu(GPUS, "light", 100), GPUS) == 16


def test_fits_spread_before_they_share():
    allocation = Allocation(Resources(), 100)
    allocation.measured("light", 0.01)
    assert [allocation.on_gpu(GPUS, "light", n).gpus for n in (1, 10, 20, 21)] == [1, 1, 1, 0.25]
    assert allocation.on_gpu(ONE_GPU, "light", 2).gpus == 0.25


def test_a_given_share_holds_until_memory_runs_out():
    allocation = Allocation(Resources(gpus=0.25), 100)
    allocation.measured("fit", 0.01)
    shares = [allocation.on_gpu(GPUS, "fit", 100)]
    while allocation.grow("fit", shares[-1]):
        shares.append(allocation.on_gpu(GPUS, "fit", 100))
    assert [share.gpus for share in shares] == [0.25, 0.5, 1]
    assert allocation.on_gpu(GPUS, "other", 100).gpus == 0.25


def test_a_trial_never_spans_nodes():
    uneven = Cluster(12, 1, 3, False, each=((0, 0), (6, 1), (6, 0)))
    requests = [
        TrialResources(4),
        TrialResources(8),
        TrialResources(4, 0.25),
        TrialResources(0, 0.25),
    ]
    assert [each.room(uneven) for each in requests] == [2, 0, 1, 4]


def test_an_autoscaling_cluster_is_asked_for_one_trial_more():
    growing = Cluster(32, 4, 1, False, autoscales=True)
    allocation = Allocation(Resources(), 100)
    assert on_cpus(allocation, growing) == (33, 1)
    assert fill(allocation, allocation.on_gpu(growing), growing) == 5


def test_a_resumed_gpu_run_asks_an_autoscaler_for_gpus():
    growing = Cluster(4, 0, 1, False, autoscales=True)
    assert Allocation(Resources(), 9, began_on_gpus=True).uses_gpus(growing)
    assert not Allocation(Resources(), 9, began_on_gpus=True).uses_gpus(CPUS)
    assert not Allocation(Resources(), 9).uses_gpus(growing)


def test_gpu_work_waits_for_gpus_that_have_gone_and_shuns_those_that_do_not_work():
    allocation = Allocation(Resources(), 100)
    assert [allocation.uses_gpus(cluster) for cluster in (CPUS, GPUS, CPUS)] == [False, True, True]
    allocation.use([], GPUS)
    assert not allocation.uses_gpus(GPUS)
