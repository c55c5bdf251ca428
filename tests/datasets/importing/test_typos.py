import pytest

from cbmtune.datasets.importing.typos import lookalikes


@pytest.mark.parametrize(
    "pair",
    [
        "regular/irregular",
        "typical/atypical",
        "distinct/indistinct",
        "hypoechoic/hyperechoic",
        "normal/abnormal",
        "microlobulated/macrolobulated",
        "grade ii/grade iii",
        "luminal a/luminal b",
        "her2 neg/her2 neg-",
        "size 1.5/size 15",
        "circumscribed/not circumscribed",
        "symmetric/asymmetric",
        "intraductal/interductal",
    ],
)
def test_opposites_are_never_offered_for_merging(pair):
    common, rare = pair.split("/")
    assert not lookalikes({common: 50, rare: 1}) and not lookalikes({common: 1, rare: 50})


@pytest.mark.parametrize("slip", ["irreglar", "irregualr", "irregullar", "irregulor", "ir-regular"])
def test_a_slip_is_matched_with_its_own_word(slip):
    assert lookalikes({"regular": 50, "irregular": 50, slip: 1}) == [["irregular", slip]]
