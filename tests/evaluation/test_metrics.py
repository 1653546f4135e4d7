import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from domainbed_daerm.evaluation.scoring import Scores, mean_over_sites, validation_score


def scores_of(logits, labels, classes=None):
    scores = Scores(classes or logits.shape[1], keeps_probabilities=True)
    for batch in zip(logits.split(7), labels.split(7)):
        scores.add(*batch)
    return scores


@given(st.integers(2, 8), st.integers(0, 40), st.integers(0, 1000))
def test_each_metric_is_scikit_learns(classes, extra_rows, seed):
    rng = np.random.default_rng(seed)
    labels = np.concatenate([np.arange(classes), rng.geometric(0.5, extra_rows) % classes])
    logits = torch.tensor(rng.normal(size=(len(labels), classes)))
    logits[::3] = logits[0].clone()  # ties
    probabilities = logits.softmax(1).numpy()
    scores = scores_of(logits, torch.tensor(labels))

    assert scores.accuracy == pytest.approx(metrics.accuracy_score(labels, probabilities.argmax(1)))
    assert scores.balanced == pytest.approx(metrics.balanced_accuracy_score(labels, probabilities.argmax(1)))
    assert scores.log_loss == pytest.approx(metrics.log_loss(labels, probabilities))
    ranked = probabilities[:, 1] if classes == 2 else probabilities
    assert scores.auroc == pytest.approx(metrics.roc_auc_score(labels, ranked, multi_class="ovr"))
    if classes > 5:
        assert scores.top5 == pytest.approx(metrics.top_k_accuracy_score(labels, probabilities, k=5))


def test_auroc_ranks_predictions_whose_probabilities_round_to_one():
    logits = torch.tensor([[0.0, 50], [0, 60], [0, 70], [0, 80]])
    assert scores_of(logits, torch.tensor([0, 0, 1, 1])).auroc == 1


def test_any_true_label_counts_and_a_class_that_the_model_lacks_is_wrong():
    logits = torch.arange(7.0).repeat(4, 1)
    single = scores_of(logits, torch.tensor([6, 2, 1, 7]), classes=8)
    assert (single.accuracy, single.top5, single.balanced) == (1 / 4, 2 / 4, 1 / 4)
    several = scores_of(logits, torch.tensor([[0, 6], [0, 3], [1, -1], [5, 6]]))
    assert (several.accuracy, several.top5) == (2 / 4, 3 / 4)
    assert several.class_counts.tolist() == [2, 1, 0, 1, 0, 1, 2]


def test_pooling_equals_scoring_all_rows_at_once():
    logits = torch.randn(30, 3)
    labels = torch.arange(30) % 3
    pooled = Scores.pooled([scores_of(logits[:4], labels[:4]), scores_of(logits[4:], labels[4:])])
    for metric in ("accuracy", "balanced", "auroc", "log_loss"):
        assert getattr(pooled, metric) == pytest.approx(getattr(scores_of(logits, labels), metric))


@pytest.mark.parametrize("metric", ["accuracy", "balanced", "auroc", "log_loss"])
def test_one_call_gives_a_metric_and_sites_with_every_class_give_their_mean(metric):
    logits = torch.randn(30, 3)
    labels = torch.arange(30) % 3
    parts = [(logits[:9], labels[:9]), (logits[9:], labels[9:])]
    values = [scores_of(*part).value(metric) for part in parts]
    assert values == pytest.approx([getattr(scores_of(*part), metric) for part in parts])
    assert mean_over_sites([scores_of(*part) for part in parts], metric) == pytest.approx(np.mean(values))


def test_sites_without_the_rare_class_do_not_flatter_a_model_that_never_finds_it():
    never = torch.tensor([1.0, 0]).repeat(4, 1)
    without = scores_of(never, torch.tensor([0, 0, 0, 0]))
    sites = [without, without, scores_of(never, torch.tensor([0, 0, 0, 1]))]
    assert mean_over_sites(sites, "balanced") == 0.5
    assert mean_over_sites(sites, "auroc") == 0.5
    assert np.isnan(mean_over_sites([without], "auroc"))
    assert Scores.pooled(sites).imbalance == 11


def test_one_row_of_a_rare_class_does_not_decide_the_validation_auroc():
    def site(labels, scores):
        tally = Scores(2, keeps_probabilities=True)
        tally.add(torch.tensor([[0.0, value] for value in scores]), torch.tensor(labels))
        return tally

    even_and_right = site([0] * 9 + [1] * 9, [-1.0] * 9 + [1.0] * 9)
    one_row_and_wrong = site([0] + [1] * 17, [1.0] + [-1.0] * 17)
    one_class = site([1] * 5, [1.0] * 5)
    sites = [even_and_right, one_row_and_wrong, one_class]
    assert mean_over_sites(sites, "auroc") == 0.5
    assert validation_score(sites, "auroc") == pytest.approx(9 / 10)
    assert np.isnan(validation_score([one_class], "auroc"))
