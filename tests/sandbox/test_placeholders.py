import contextlib

import pytest

from egressproxy.sandbox.placeholders import reserved


@pytest.mark.parametrize("folder", [True, False])
def test_a_placeholder_stays_until_the_last_launch_that_needs_it_ends(tmp_path, folder):
    path = tmp_path / "settings.json"
    with contextlib.ExitStack() as second:
        with reserved(path, folder=folder):
            second.enter_context(reserved(path, folder=folder))
        assert path.exists()
    assert not path.exists()


def test_an_empty_folder_of_the_users_own_is_left_alone(tmp_path):
    (tmp_path / ".claude").mkdir()
    with reserved(tmp_path / ".claude", folder=True):
        pass
    assert (tmp_path / ".claude").is_dir()


def test_what_the_user_writes_meanwhile_is_kept(tmp_path):
    file, folder = tmp_path / "settings.json", tmp_path / ".claude"
    with reserved(file, folder=False), reserved(folder, folder=True):
        assert file.read_text() == "{}\n"
        file.write_text('{"model": "x"}')
        (folder / "notes").touch()
    assert file.read_text() == '{"model": "x"}'
    assert (folder / "notes").exists()
