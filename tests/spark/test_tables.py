"""Raw DataFrames: what is learned from them, and that it is what pandas' rows would give."""

import datetime as dt
import decimal

import numpy as np
import pyarrow
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.sql import functions
from spark_sessions import frame_of, on_one_worker

import netkiln as nk
from netkiln.graph.network import network_of
from netkiln.spark import Estimator, table_encoder, tables

pytestmark = on_one_worker

ROWS = range(60)
START = dt.datetime(2024, 10, 26, tzinfo=dt.UTC)
RAW = {
    "size": [None if i % 7 == 0 else np.nan if i == 3 else i % 11 * 100.0 for i in ROWS],
    "rooms": [None if i % 5 == 0 else i % 4 for i in ROWS],
    "the.city": [("Oslo", "Lima", None)[i % 3] if i < 50 else "Pune" for i in ROWS],
    "lift": [(True, False, None, True)[i % 4] for i in ROWS],
    "built": [None if i == 8 else dt.date(1990 + i % 9, 1 + i % 12, 5) for i in ROWS],
    "seen": [None if i == 9 else START + dt.timedelta(minutes=30 * i) for i in ROWS],
    "wait": [None if i == 2 else dt.timedelta(hours=i % 6) for i in ROWS],
    "fee": [decimal.Decimal(i % 8) / 4 for i in ROWS],
    "note": [f"note {i}" for i in ROWS],
}
KINDS = [("flat", "house", "barn")[i % 3] for i in ROWS]


def test_raw_columns_are_learned_from_the_training_rows_with_labels(spark, tmp_path, monkeypatch):
    frame = frame_of(spark, **RAW, label=KINDS, held=[i >= 50 for i in ROWS])
    estimator = Estimator(featuresCols=list(RAW), layers=[16], batchSize=50, learningRate=0.05)
    estimator.setValidationIndicatorCol("held").setProbabilityCol("p")
    Pipeline(stages=[estimator]).save(str(tmp_path / "pipeline"))
    with pytest.warns(UserWarning, match="left out: 'note'"):
        Pipeline.load(str(tmp_path / "pipeline")).fit(frame).save(str(tmp_path / "fitted"))
    (fitted,) = PipelineModel.load(str(tmp_path / "fitted")).stages

    model, history = fitted.network, fitted.history
    with pytest.warns(UserWarning):
        alone = nk.TableEncoder(pyarrow.table(RAW)[:50])
    assert network_of(model).ports[0].reader.settings == network_of(alone).ports[0].reader.settings
    assert next(iter(model.layers.values())) == alone.layers["scale_columns"]
    assert model.classes == ("barn", "flat", "house")
    assert len(history["val_loss"]) <= np.argmin(history["val_loss"]) + 1 + tables.PATIENCE
    assert history["accuracy"][-1] == 1

    expected = nk.Sequential(model, nk.Softmax()).predict(RAW)
    spark.conf.set("spark.sql.session.timeZone", "Europe/Oslo")  # where an hour comes twice
    for _ in ("as this Spark does", "through pandas, as before 4.1"):
        rows = fitted.transform(frame.drop("note", "label")).select("prediction", "p").collect()
        np.testing.assert_allclose([row.p.toArray() for row in rows], expected, atol=1e-5)
        assert [row.prediction for row in rows] == [model.classes[i] for i in expected.argmax(1)]
        monkeypatch.delattr(functions, "arrow_udf", raising=False)


def test_a_number_is_predicted_in_its_own_unit(spark):
    price = [1e9 + 50 * (city == "Oslo") for city in RAW["the.city"]]
    frame = frame_of(spark, city=RAW["the.city"], label=price)
    estimator = Estimator(featuresCols=["city"], loss="mse", layers=[], epochs=60, batchSize=60)
    rows = estimator.setLearningRate(0.1).fit(frame).transform(frame).collect()
    np.testing.assert_allclose([row.prediction for row in rows], price, rtol=0, atol=5)


def test_a_model_of_ones_own_on_a_sample_predicts_numbers_that_are_labels(spark, monkeypatch):
    frame = spark.range(400, numPartitions=1).selectExpr("id % 2 AS odd", "3 + id % 2 * 4 AS label")
    monkeypatch.setattr(tables, "SAMPLE_BYTES", 800)
    seen, make = [], nk.TableEncoder
    monkeypatch.setattr(tables, "TableEncoder", lambda x, **k: seen.append(len(x)) or make(x, **k))
    model = nk.Sequential(table_encoder(frame.drop("label")), nk.Dense(1), seed=0)
    assert 70 < seen[0] < 130
    model.classes = [7, 3]
    trainer = nk.Trainer(model, "binary_cross_entropy", nk.optim.sgd(1))
    predicted = Estimator(trainer).fit(frame).transform(frame)
    assert dict(predicted.dtypes)["prediction"] == "double"
    assert all(row.prediction == row.label for row in predicted.collect())


@pytest.mark.parametrize(
    ("settings", "kind", "pattern"),
    [
        ({"featuresCols": "a"}, nk.UsageError, "featuresCols must be a list"),
        ({"featuresCols": ["b"]}, nk.UsageError, "no column 'b', for featuresCols"),
        ({"featuresCols": ["a", "label"]}, nk.UsageError, "'label' is among the featuresCols"),
        ({"featuresCols": ["many"]}, nk.UsageError, "'many', .* but is array<double>"),
        ({"labelCol": "part"}, nk.UsageError, 'Set loss to "cross_entropy" if it holds classes'),
        ({"loss": "hinge"}, nk.UsageError, "loss is one of"),
        ({"featuresCols": None, "layers": [4]}, nk.UsageError, "'layers' only goes with"),
        ({"labelCol": "part", "loss": "cross_entropy"}, nk.DataError, "has fractions"),
    ],
)
def test_what_cannot_be_learned_is_refused(spark, settings, kind, pattern):
    frame = frame_of(spark, a=[1.0, 2], label=["x", "y"], part=[0.5, 1], many=[[1.0], [2.0]])
    with pytest.raises(kind, match=pattern):
        Estimator(featuresCols=["a"]).setParams(**settings).fit(frame)
