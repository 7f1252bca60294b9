import pytest

from wenxin_appzoo.cli import main


@pytest.fixture
def wenxin(capsys):
    """Run a command, and return its output: on failure, what it said on standard error."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run
