"""The server's page of a real run, against what its held-out rows give by hand."""

import pytest
from federations import make_frames
from harness import Rig
from pages import AWKWARD, Page

from dpzv import storage
from dpzv.report.writing import write_report

SEALED = {"method": "sealed", "sealed.labels": "randomised"}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    server, clients = make_frames(300)
    server["y"] = server["y"].replace("yes", "yes" + AWKWARD)
    settings = SEALED | {"server.threshold": {"recall": 0.9}}
    with Rig(tmp_path_factory.mktemp("run"), settings, (server, clients)) as rig:
        return rig.talk().server.finish().as_dict()


def page_of(folder, fields):
    storage.write_json(folder / "result.json", fields)
    return Page(write_report(folder))


@pytest.mark.slow
def test_the_page_has_what_a_review_asks_for(result, tmp_path):
    page, name = page_of(tmp_path, result), f"“yes{AWKWARD}”"
    found, counts = result["discrimination"]["refit"], result["decision"]["test"]
    hits, misses = counts["true_positives"], counts["false_negatives"]
    top = found["lift"][0]
    for text in (
        f"Refit head (not private)|{found['ks']:.4f}|",
        f"|{top['rate']:.1%}|{top['lift']:.2f}×|{top['captured']:.1%}|2|",
        f"true class|predicted {name}|predicted “no”|all|{name}|{hits:g}|{misses:g}|",
        f"recall {hits / (hits + misses):.1%}. That threshold was chosen on validation rows",
        *(f"|{party}|{each['share']:.1%}|" for party, each in result["importance"].items()),
        "210 training, 30 validation and 60 test rows. At random",
        f"torch {result['versions']['torch']}",
        "for labels, against any client.",
    ):
        assert text in page.text
    assert page.pictures[:2] == ["ROC curve", "Precision against recall"]


def test_the_card_tells_of_dates_weights_and_a_missed_target(result, tmp_path):
    split = {"by": "date", "column": AWKWARD, "periods": {"test": ["2025-01-01", "2025-03-31"]}}
    changes = {
        "split": split,
        "weight_column": "w",
        "decision": result["decision"] | {"met": False},
    }
    text = page_of(tmp_path, result | changes).text
    assert f"By the date in “{AWKWARD}”: test from 2025-01-01 to 2025-03-31." in text
    assert "“w” weights the refit head" in text
    assert "recall of 90.0%, which the validation rows did NOT reach" in text
    assert "random split" not in text


def test_a_regression_has_a_card_and_no_curve_of_classes(result, tmp_path):
    task = {"classes": [], "label_range": [0, 50], "class_weights": None}
    without = dict.fromkeys(("discrimination", "decision", "calibration", "versions"))
    page = page_of(tmp_path, result | without | {"task": task})
    assert "Regression of a label from 0 to 50." in page.text
    assert "Versions|This run did not record them." in page.text
    assert (page.pictures, "decile" in page.text) == ([], False)
