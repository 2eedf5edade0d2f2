import re

from examples import classify_sentences, generate_text


def test_the_sentence_classifier_beats_the_commonest_class(capsys):
    classify_sentences.main(["--epochs", "2"])
    accuracy, commonest = map(float, re.findall(r": ([\d.]+)%", capsys.readouterr().out)[-2:])
    assert accuracy > commonest + 20


def test_the_transformer_beats_the_frequencies_of_characters(capsys):
    generate_text.main(["--steps", "100"])
    text = capsys.readouterr().out
    bits, by_frequency = map(float, re.findall(r": ([\d.]+) bits", text))
    assert 2 < bits < by_frequency - 0.5  # far fewer bits would mean that it sees the future
    assert len(text.partition(generate_text.PROMPT)[2]) == 301
