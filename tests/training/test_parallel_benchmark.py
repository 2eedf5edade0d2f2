from benchmarks import distributed


def test_the_report_derives_speed_ups_and_a_labelled_projection(capsys):
    rounds = [[0.016, 0.010, 0.002, 0.008]]
    distributed.report({"timings": [rounds] * len(distributed.CASES), "sums": [0.0002, 0.0003]})
    text = capsys.readouterr().out
    assert "| 16.00 ms | 10.00 ms | 8.00 ms | 2.00 ms | 1.60 | 1.60 to 1.60 | 2.00 |" in text
    assert "A projection, not a measurement" in text
    # 30 hops of 0.1 ms and 56 kB at 1.25 GB/s; 16 * 16 / (8 + 4.35) is 20.7.
    assert "| 16 | synchronous | 8.0 ms | 4.4 ms | 21 times |" in text
