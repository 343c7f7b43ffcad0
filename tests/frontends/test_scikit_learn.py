"""Pipelines as skl2onnx exports them with its defaults, against ONNX Runtime."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import cluster, compose, decomposition, ensemble, impute, linear_model, naive_bayes, neighbors, svm
from sklearn import preprocessing as pre
from sklearn.pipeline import make_pipeline

from tests.frontends.onnx_models import check_model, floats

X = floats(120, 5)
NUMBERS = X[:, 0] + X[:, 1] * X[:, 2]
TWO, THREE = (NUMBERS > 0).astype(np.int64), np.array(["low", "middle", "high"])[np.digitize(NUMBERS, [-0.5, 0.5])]
CASES = [
    (ensemble.RandomForestClassifier(9), TWO),
    (ensemble.ExtraTreesClassifier(9, min_samples_leaf=3), THREE),
    (ensemble.GradientBoostingClassifier(n_estimators=9), TWO),
    (ensemble.GradientBoostingClassifier(n_estimators=9), THREE),
    (ensemble.RandomForestRegressor(9), NUMBERS),
    (ensemble.AdaBoostClassifier(n_estimators=3), THREE),
    (ensemble.IsolationForest(n_estimators=2), None),
    (make_pipeline(pre.StandardScaler(), decomposition.PCA(3), linear_model.LogisticRegression()), THREE),
    (make_pipeline(pre.MinMaxScaler(), pre.PolynomialFeatures(), linear_model.Ridge()), NUMBERS),
    (make_pipeline(pre.Normalizer(), linear_model.SGDClassifier("log_loss")), TWO),
    (svm.SVC(), THREE),
    (svm.SVC(), TWO),
    (svm.SVR(), NUMBERS),
    (naive_bayes.GaussianNB(), THREE),
    (neighbors.KNeighborsClassifier(), THREE),
    (cluster.KMeans(3), None),
]


def exported(estimator, *arguments, **options):
    return to_onnx(estimator, *arguments, target_opset={"": 18, "ai.onnx.ml": 3}, **options)


@pytest.mark.parametrize(("estimator", "y"), CASES, ids=lambda each: type(each).__name__)
def test_an_estimator(estimator, y):
    np.random.seed(0)
    check_model(exported(estimator.fit(X, y), X[:1]), {"X": floats(50, 5)})


def test_a_table_with_categories_and_missing_values():
    def table(count):
        x = floats(count, 2)
        return np.where(x > 1, np.nan, x), np.array(["red", "green", "new"], object)[np.arange(count) % 3][:, None]

    numbers, colours = table(120)
    columns = compose.make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), pre.StandardScaler()), [0, 1]),
        (pre.OneHotEncoder(categories=[["green", "red"]], handle_unknown="ignore"), [2]),
        (pre.OrdinalEncoder(), [2]),
    )
    pipeline = make_pipeline(columns, ensemble.GradientBoostingClassifier(n_estimators=5))
    types = [("numbers", FloatTensorType([None, 2])), ("colour", StringTensorType([None, 1]))]
    model = exported(pipeline.fit(np.hstack([numbers, colours]), THREE), initial_types=types)
    check_model(model, dict(zip(("numbers", "colour"), table(31), strict=True)))
