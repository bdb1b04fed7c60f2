"""The text demo, with a few steps."""

import re

from headstart.comparison.text_demo import run_text_demo


def test_text_demo_shows_a_lower_loss_and_saves_its_plot(tmp_path, capsys):
    run_text_demo(tmp_path / "plot.png", step_count=4)
    rows = re.findall(r"^(default|auto) +(\d\.\d+)", capsys.readouterr().out, re.MULTILINE)
    initial_losses = {method: float(loss) for method, loss in rows}
    assert initial_losses["auto"] < initial_losses["default"] - 1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
