"""What a checkpoint decodes and scores is bounded, and is what the log says."""


def test_a_pair_that_is_reported_as_dropped_is_not_decoded(run, text_file):
    text = text_file("a b\n" + "a " * 1000 + "\nb a\n")
    run.train(f"-vs {text} -vt {text} --max-updates 1 --decode-and-evaluate -1")
    assert "2 pairs kept, 1 dropped" in run.log and "Checkpoint decoder: 2 sentences" in run.log
    assert (run.folder / "decode.source.0").read_text() == "a b\nb a\n"


def test_ter_is_left_out_on_long_sentences_unless_it_ranks_checkpoints(run, text_file):
    text = text_file("a b c " * 9)
    short, asked, flags = run.beside("short"), run.beside("asked"), "--max-updates 1 --decode-and-evaluate 1"
    short.train(flags)
    run.train(f"{flags} -vs {text} -vt {text}")
    asked.train(f"{flags} -vs {text} -vt {text} --optimized-metric ter")
    assert [model.rows()[0]["ter-val"] != "None" for model in (short, run, asked)] == [True, False, True]
    assert "no TER" in run.log and "bleu-val" in run.rows()[0]


def test_escape_codes_in_samples_and_errors_are_shown_as_text(run, command, text_file):
    text = text_file("a \x1b[2Jb\x9b\n")
    flags = f"-vs {text} -vt {text} --max-updates 1 --decode-and-evaluate 1"
    shown = command(f"train {' '.join(run.words(flags))}").err
    refusal = command("translate -m \x1b[2J").err
    for output in (shown, run.log, refusal):
        assert r"\x1b[2J" in output and "\x1b" not in output and "\x9b" not in output
