import pytest

from tests.launch.cluster.hosts import booted

pytest.register_assert_rewrite("tests.launch.cluster.reports")


@pytest.fixture(scope="package")
def booted_hosts(tmp_path_factory):
    with booted(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts


@pytest.fixture
def hosts(booted_hosts):
    """Two hosts, with empty folders and a working link."""
    booted_hosts.reset()
    return booted_hosts
