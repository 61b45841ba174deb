import pytest

from tests.namespaces import run_isolated


@pytest.mark.timeout(700)
def test_the_guides_lead_from_an_empty_server_to_a_model_that_has_learnt(tmp_path):
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 localhost hub.example.org\n")

    output = run_isolated(
        "-m", "tests.examples.guides", tmp_path, setup=f"mount --bind {hosts} /etc/hosts", seconds=600
    )

    assert "A function is " in output
