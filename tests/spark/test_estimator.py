"""The estimator and its model on local[2]. Each job costs about a second, so tests do much."""

import copy
import decimal
import threading

import numpy as np
import pandas as pd
import pytest
from comparisons import assert_same_weights
from pyspark.errors import PythonException
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import SparkSession, functions
from spark_sessions import frame_of, on_one_worker

import netkiln as nk
from examples import datasets, train_on_spark
from netkiln.spark import Estimator, Model

pytestmark = on_one_worker

X = np.random.default_rng(0).normal(size=(40, 4)).round(2) * (np.arange(160).reshape(40, 4) % 3 > 0)
Y = X[:, :3].argmax(1)


def classifier():
    model = nk.Sequential(nk.Input(C=4), nk.Dense(8, activation="tanh"), nk.Dense(3), seed=0)
    return nk.Trainer(model, "cross_entropy", nk.optim.adam(0.05), metrics=["accuracy"], seed=0)


def assert_fitted_like(fitted, trainer):
    for name, expected in trainer.model.weights.items():
        np.testing.assert_allclose(fitted.network.weights[name], expected, 0, 1e-5, err_msg=name)
    assert fitted.history == {k: pytest.approx(x, abs=1e-5) for k, x in trainer.history.items()}


def test_two_workers_give_the_weights_of_one_process_from_dense_and_sparse_vectors(spark):
    vectors = [
        Vectors.dense(row) if i % 2 else Vectors.sparse(4, row.nonzero()[0], row[row != 0])
        for i, row in enumerate(X)
    ]
    weights, held_out = np.arange(40) % 4, np.arange(40) >= 31
    rows = zip(vectors, Y.tolist(), map(decimal.Decimal, weights.tolist()), held_out.tolist())
    frame = spark.createDataFrame(rows, ["features", "label", "a.weight", "held"])
    trainer = classifier()
    estimator = Estimator(trainer=trainer, numWorkers=2, epochs=5, batchSize=31)
    estimator.setWeightCol("a.weight").setValidationIndicatorCol("held")
    fitted = estimator.fit(frame, {estimator.probabilityCol: "p"})
    assert_same_weights(trainer.model.weights, classifier().model.weights)
    validation = X[31:], Y[31:], weights[31:]
    ratios = weights[:31] / weights[:31].mean()
    trainer.fit(X[:31], Y[:31], sample_weight=ratios, epochs=5, validation=validation)
    assert_fitted_like(fitted, trainer)

    predicted = fitted.transform(frame)
    assert predicted.columns == [*frame.columns, "prediction", "p"]
    assert predicted._jdf.queryExecution().executedPlan().toString().count("predict(") == 1
    assert predicted.schema.fields[:4] == frame.schema.fields
    rows, expected = predicted.collect(), nk.Sequential(trainer.model, nk.Softmax()).predict(X)
    assert [row.features for row in rows] == vectors
    assert [row.prediction for row in rows] == expected.argmax(1).tolist()
    np.testing.assert_allclose([row.p.toArray() for row in rows], expected, atol=1e-5)


def test_a_pipeline_and_its_fitted_model_save_and_load(spark, tmp_path):
    frame = frame_of(spark, **dict(zip("abcd", X.T)), kind=Y)
    estimator = Estimator(classifier(), featuresCol="x", labelCol="kind", epochs=3, batchSize=40)
    Pipeline(stages=[VectorAssembler(inputCols=list("abcd"), outputCol="x"), estimator]).save(
        str(tmp_path / "pipeline")
    )
    pipeline = Pipeline.load(str(tmp_path / "pipeline"))
    assert pipeline.getStages()[1].uid == estimator.uid
    pipeline.fit(frame).write().overwrite().save(str(tmp_path / "pipeline"))
    fitted, trainer = PipelineModel.load(str(tmp_path / "pipeline")), classifier()
    trainer.fit(X, Y, epochs=3, batch_size=40)
    assert_fitted_like(fitted.stages[1], trainer)
    predictions = [row.prediction for row in fitted.transform(frame).collect()]
    assert predictions == trainer.model.predict(X).argmax(1).tolist()
    with pytest.raises(nk.FormatError, match=r"holds a netkiln\.spark\.Model, not"):
        Estimator.load(str(next(tmp_path.glob("pipeline/stages/1_*"))))


def test_a_cross_validator_finds_the_better_rate_on_a_scalar_column(spark):
    frame = frame_of(spark, features=X[:, 0], label=2 * X[:, 0] + 1)
    trainer = nk.Trainer(nk.Sequential(nk.Input(C=1), nk.Dense(1), seed=0), "mse", "sgd")
    estimator = Estimator(trainer, epochs=8, batchSize=4, averageEvery=2)
    grid = ParamGridBuilder().addGrid(estimator.learningRate, [1e-4, 0.3]).build()
    search = CrossValidator(
        estimator=estimator, estimatorParamMaps=grid, evaluator=RegressionEvaluator(), numFolds=2
    )
    found = search.setSeed(0).fit(frame)
    assert found.avgMetrics[1] < 0.05 < found.avgMetrics[0]
    weights = found.bestModel.network.weights
    assert [x.item() for x in weights.values()] == pytest.approx([2, 1], abs=0.02)


def test_partitions_of_five_two_and_no_rows_count_by_their_rows(spark):
    frame = spark.range(1, 16, numPartitions=3).filter("id <= 7")
    frame = frame.selectExpr("id AS features", "2 * id AS label")
    places = frame.select(functions.spark_partition_id()).collect()
    assert [place for (place,) in places] == [0] * 5 + [1] * 2
    model = nk.Sequential(nk.Input(C=1), nk.Dense(1, bias=False))
    model.weights["dense.kernel"] = [[0]]
    fitted = Estimator(nk.Trainer(model, "mse", nk.optim.sgd(0.01)), batchSize=7).fit(frame)
    assert fitted.network.weights["dense.kernel"].item() == pytest.approx(0.8)
    assert fitted.history["loss"] == pytest.approx([80])


def test_a_seed_gives_the_same_weights_in_whatever_order_the_rows_arrive(spark):
    class Doubled(nk.Layer):
        def forward(self, scope, x):
            return 2 * x

    model = nk.Sequential(nk.Input(C=4), Doubled(), nk.Dropout(0.2), nk.Dense(3), seed=0)
    estimator = Estimator(nk.Trainer(model, "cross_entropy", seed=0), numWorkers=1, batchSize=8)
    first, second = (
        estimator.fit(frame_of(spark, features=X[::way], label=Y[::way])) for way in (1, -1)
    )
    assert_same_weights(first.network.weights, second.network.weights)
    assert (first.network.weights["dense.bias"] != model.weights["dense.bias"]).all()


def test_transform_leaves_the_other_columns_to_spark(spark):
    network = classifier().model
    frame = spark.range(2).selectExpr("id", "array(id, 1, 2, 3) AS features")
    frame = frame.selectExpr("*", "make_ym_interval() AS not_for_arrow", "1 / (id - id) AS unused")
    rows = Model(network).transform(frame).select(frame.id, "prediction").collect()
    assert [row.id for row in rows] == [0, 1]
    expected = network.predict([[0, 1, 2, 3], [1, 1, 2, 3]])
    np.testing.assert_allclose([row.prediction for row in rows], expected, 1e-5)


def test_columns_that_a_model_has_learned_go_by_name(spark):
    trainer, table = classifier(), pd.DataFrame(X, columns=list("abcd"))
    trainer.fit(table, Y)
    rows = Model(trainer.model).transform(spark.createDataFrame(table[list("dcab")])).collect()
    np.testing.assert_allclose([x.prediction for x in rows], trainer.model.predict(X), atol=1e-5)


def test_a_worker_without_rows_takes_part(spark):
    trainer = classifier()
    fitted = Estimator(trainer, epochs=2).fit(frame_of(spark, features=X[:1], label=Y[:1]))
    trainer.fit(X[:1], Y[:1], epochs=2)
    assert_fitted_like(fitted, trainer)


def test_sequences_named_columns_and_several_outputs(spark):
    steps = nk.Input(T=None, C=4, name="steps")
    table = nk.Input(columns=["a", "b"], missing=0.5, name="table")
    colour = nk.Input(categories=["red", "blue"], name="colour")
    pooled = nk.Concat()(nk.GlobalMeanPool()(steps), table, nk.Embedding(2, 3)(colour))
    outputs = {"tags": nk.Dense(3)(steps), "size": nk.Dense(2)(pooled)}
    model = nk.Model([steps, table, colour], outputs, seed=0)
    own_loss = lambda output, target: abs(output - target)  # noqa: E731
    trainer = nk.Trainer(model, {"tags": "cross_entropy", "size": own_loss}, nk.optim.sgd(0.1))
    cuts = [3, 4, 4, 20]
    x = {"steps": [part.tolist() for part in np.split(X, cuts)], "a": [1.0, None, 3, 4, 5]}
    x |= {"b": [0, 1, 0, 1, 1], "colour": ["blue", "red", "blue", "blue", "red"]}
    y = {"tags": [part.tolist() for part in np.split(Y, cuts)], "size": X[:5, :2]}
    frame = frame_of(spark, **x, **y)
    fitted = Estimator(trainer, epochs=2).fit(frame)
    trainer.fit(x, y, epochs=2)
    assert_fitted_like(fitted, trainer)
    rows, expected = fitted.transform(frame).collect(), model.predict(x)
    assert [r.prediction.tags for r in rows] == [y.argmax(1).tolist() for y in expected["tags"]]
    np.testing.assert_allclose([r.prediction.size for r in rows], expected["size"], atol=1e-5)


def test_transform_compiles_once_in_a_process_and_uses_the_cores_of_its_task(spark, tmp_path):
    log = tmp_path / "programs"

    def spy(x):
        """Runs as the worker traces the model, and records each program prepared after that."""
        from pyspark import TaskContext

        from netkiln import engines

        def recording(program, cells, sizes, settings, prepare=engines.prepare):
            with open(log, "a") as file:
                print(sizes.get("N"), settings.threads, file=file)
            return prepare(program, cells, sizes, settings)

        if TaskContext.get() and engines.prepare.__name__ != "recording":
            engines.prepare = recording
        return x

    network = nk.Sequential(nk.Input(C=1), nk.Lambda(spy), nk.Dense(1), seed=0)
    frame = spark.range(0, 1000, numPartitions=1).withColumnRenamed("id", "features")
    with nk.settings(threads=3):
        rows = Model(network).transform(frame).collect()
    expected = network.predict(np.arange(1000)[:, None])[:, 0]
    np.testing.assert_allclose([row.prediction for row in rows], expected, 1e-6)
    assert log.read_text() == "256 1\n"


@pytest.mark.parametrize(
    ("features", "label", "kind", "pattern"),
    [
        (None, 0, nk.DataError, "'features', for the input .* holds a null"),
        ([1.0, 2, 3, 4], 9, nk.DataError, r"0\.\.2, but is 9"),
    ],
)
def test_a_bad_row_on_one_worker_is_an_error_on_the_driver(spark, features, label, kind, pattern):
    frame = frame_of(spark, features=[*X.tolist(), features], label=[*Y.tolist(), label])
    with pytest.raises(kind, match=r"^Worker \d of 2 failed: [^:]*:?[^:]*" + pattern):
        Estimator(classifier()).fit(frame)


@pytest.mark.parametrize("condition", ["rand(0) < 0.000001", "false"], ids=["found", "known"])
def test_no_rows_at_all_are_an_error(spark, condition):
    frame = frame_of(spark, features=X, label=Y).filter(condition)
    with pytest.raises(nk.DataError, match="nothing to train on"):
        Estimator(classifier()).fit(frame)


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"numWorkers": 3}, "All 3 workers must run at once, but the cluster has 2 task slots"),
        ({"featuresCol": "x"}, r"no column 'x', for the input .*featuresCol.*'features', 'label'"),
        ({"labelCol": "y"}, r"no column 'y', for the target \(labelCol\)"),
        ({"featuresCol": "text"}, "must hold vectors, numbers or arrays of numbers, but is string"),
        ({"validationIndicatorCol": "label"}, "must be boolean, but is bigint"),
        ({"trainer": None}, "trainer must be an nk.Trainer"),
        ({"epochs": 0}, "epochs must be a whole number"),
        ({"batchSize": 2.5}, "batchSize must be a whole number"),
        ({"checkpointDir": "hdfs://data"}, "a folder that every executor has mounted"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
    ],
)
def test_what_the_driver_can_see_is_refused_before_any_job(spark, settings, pattern):
    frame = frame_of(spark, features=X[:1], label=Y[:1], text=["a"])
    with pytest.raises(nk.UsageError, match=pattern):
        Estimator(classifier()).setParams(**settings).fit(frame)


def test_what_cannot_be_predicted_sent_or_loaded_is_refused(spark, tmp_path):
    frame, lock = frame_of(spark, features=X[:1], label=Y[:1]), threading.Lock()
    network = classifier().model
    with pytest.raises(nk.UsageError, match="a column 'label' already"):
        Model(network, predictionCol="label").transform(frame)
    with pytest.raises(nk.UsageError, match="Expected a Spark DataFrame, but got a ndarray"):
        Model(network).transform(X)
    with pytest.raises(nk.UsageError, match="probabilityCol needs"):
        Estimator(nk.Trainer(network, "mse"), probabilityCol="p").fit(frame)
    own = Estimator(nk.Trainer(network, lambda output, target: lock and output))
    with pytest.raises(nk.UsageError, match="cannot be sent to the executors"):
        own.fit(frame)
    (tmp_path / "earlier").touch()
    with pytest.raises(nk.UsageError, match="could not be loaded again"):
        own.write().overwrite().save(str(tmp_path))
    assert (tmp_path / "earlier").exists()


def test_transform_tells_nan_from_null(spark):
    fitted = Model(classifier().model, predictionCol="outputs")
    frame = frame_of(spark, features=[[np.nan, 0, 0, 0], [0.0, 0, 0, 0]]).coalesce(1)
    found = [row.outputs for row in fitted.transform(frame).collect()]
    np.testing.assert_array_equal(found, [[np.nan] * 3, [0] * 3])
    with pytest.raises(PythonException, match="holds a null"):
        fitted.transform(frame_of(spark, features=[[None, 0.0, 0, 0]])).collect()


def test_spark_connect_is_refused(monkeypatch):
    """The real classes cannot be imported without gRPC."""
    remote = type("Remote", (), {"__module__": "pyspark.sql.connect.dataframe"})()
    estimator = Estimator(classifier())
    monkeypatch.setattr(SparkSession, "active", lambda: remote)
    for call in (estimator.fit, Model(classifier().model).transform, estimator.save, Model.load):
        with pytest.raises(nk.UsageError, match="does not work over Spark Connect"):
            call(remote)


def test_a_copy_has_its_own_parameters():
    estimator = Estimator(classifier(), epochs=2)
    twin = estimator.copy({estimator.epochs: 5})
    assert (estimator.getEpochs(), twin.getEpochs(), twin.getBatchSize()) == (2, 5, 32)
    assert copy.copy(twin).setEpochs(None).getEpochs() == 1
    assert "the rows of one step, over all workers (default: 32)" in estimator.explainParams()


def test_the_example_reaches_the_accuracy_of_one_process(spark, tmp_path):
    with nk.settings(engine="native"):
        together, alone = train_on_spark.accuracies(spark, datasets.digits(), tmp_path, 25, seed=0)
    assert alone > 0.94
    assert together == pytest.approx(alone, abs=0.02)
