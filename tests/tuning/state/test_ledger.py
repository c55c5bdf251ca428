import numpy as np
import pytest

from cbmtune.cluster.storage.uris import open_store
from cbmtune.tuning.state.ledger import Fit, Ledger

FIT = Fit(key="a", stage="joint", fold=0, epochs=(1,), objective=(0.5,))


@pytest.fixture
def ledger(tmp_path):
    return Ledger(open_store(tmp_path))


def test_a_record_is_read_without_its_arrays(ledger, monkeypatch):
    ledger.enter(FIT, {"metric.1": np.zeros(10**6)})
    sizes, read = [], type(ledger.store).read_start

    def counted(*arguments):
        sizes.append(len(content := read(*arguments)))
        return content

    monkeypatch.setattr(type(ledger.store), "read_start", counted)
    assert ledger.fits() == ledger.fits(["a", "absent"]) == [FIT]
    assert 0 < sum(sizes) < 10**6


def test_a_long_record_is_read_whole(ledger):
    long = FIT.model_copy(update={"losses": tuple(np.linspace(0, 1, 10**4))})
    ledger.enter(long, {})
    assert ledger.fits() == [long]


@pytest.mark.filterwarnings("ignore")
def test_no_damage_gives_another_record_or_an_error(ledger):
    ledger.enter(FIT, {"metric.1": np.arange(3.0)})
    path = ledger.store.root / "fits/a.npz"
    whole = path.read_bytes()
    for place in range(len(whole)):
        flipped = (whole[:place] + bytes([whole[place] ^ b]) + whole[place + 1 :] for b in (1, 80))
        for damaged in (whole[:place], *flipped):
            path.write_bytes(damaged)
            assert ledger.fits() in ([], [FIT])
            if ledger.fits(verify=True):
                assert ledger.arrays("a", bool)["metric.1"].tolist() == [0, 1, 2]
