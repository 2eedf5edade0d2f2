"""The earlier names of `sketches`, until their last users have switched."""

from netkiln.graph import sketches
from netkiln.tensor.variables import trained_on

Lesson, Lessons, OldRun = sketches.RowSketch, sketches.Sketches, sketches.LegacyRun
MAX_MARKS, spread_over = sketches.MAX_FINGERPRINTS, sketches.sample_places
with_lesson, as_json, from_json = sketches.with_sketch, sketches.as_json, sketches.from_json
Lesson.old, Lesson.marks, _of = Lesson.legacy, Lesson.fingerprints, Lesson.of
Lesson.of = lambda *x, old=None, **more: _of(*x, **({"legacy": old} | more))


def lessons_of(variables):
    return sketches.combined(map(trained_on, variables))
