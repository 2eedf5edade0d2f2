"""Pipelines that release 0.1.0 saved, before and after fitting, give what they gave there."""

import json
import zipfile
from pathlib import Path

import numpy as np
from comparisons import assert_close
from pyspark.ml import Pipeline, PipelineModel
from spark_sessions import on_one_worker, session

pytestmark = on_one_worker

KEPT = Path(__file__).parents[1] / "formats" / "kept"


def test_a_kept_pipeline_transforms_and_fits_as_it_did(tmp_path):
    kept = json.loads((KEPT / "outputs-0.1.json").read_text())["spark"]
    with zipfile.ZipFile(KEPT / "spark-pipeline-0.1.zip") as archive:
        archive.extractall(tmp_path)
    rows = [(x.tolist(), int(x[0] > 0)) for x in np.sin(np.arange(72.0) * 1.7).reshape(24, 3)]
    with session("local[1]", tmp_path) as spark:
        frame = spark.createDataFrame(rows, "features array<double>, label int").coalesce(1)
        saved = PipelineModel.load(str(tmp_path / "fitted"))
        later = Pipeline.load(str(tmp_path / "pipeline")).fit(frame)
        assert len(saved.stages[0].history["loss"]) == 2
        for name, fitted in {"saved": saved, "later": later}.items():
            found = [row.p[1] for row in fitted.transform(frame).collect()[:4]]
            assert_close(np.float32(found), kept[name], "float32")
