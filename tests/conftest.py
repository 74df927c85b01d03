import functools
import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    """Each of xdist's processes keeps to its own cores, since torch's threads wait for one another."""
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[int(worker["workerid"].removeprefix("gw")) :: worker["workercount"]] or cores)


def pytest_collection_modifyitems(items):
    """The longest first, so that neither process is left with one at the end."""
    items.sort(key=lambda item: "hello_learns" not in item.name)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model, by architecture."""
    from tests.support.models import write_tiny_model

    return functools.cache(lambda kind="llama": write_tiny_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def smol():
    from agl_ray.model.files import model_folder

    return model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def compiler(monkeypatch):
    """Makes the CPU kernels come from the compiler that it is given."""
    from agl_ray.model.cpu import library

    def use(command):
        monkeypatch.setenv("CXX", command)
        for name in ("_library", "why_no_kernels"):
            monkeypatch.setattr(library, name, functools.cache(getattr(library, name).__wrapped__))

    return use


@pytest.fixture(params=["kernels", "torch alone"])
def with_and_without_kernels(request, compiler):
    if request.param == "torch alone":
        compiler("no-such-compiler")


@pytest.fixture
def store(tmp_path):
    from agl_ray.store import SqliteLightningStore

    store = SqliteLightningStore(tmp_path / "store.db")
    yield store
    store.close()


@pytest.fixture
def episode(store, tiny):
    from tests.support.episodes import start_episode

    return lambda generate=None, folder=None, **settings: start_episode(store, folder or tiny(), generate, **settings)


@pytest.fixture(scope="session")
def shaped(tmp_path_factory):
    """The folder of a tiny model with a real model's chat template, by the template's name."""
    from tests.support.models import write_shaped_model

    return functools.cache(lambda name: write_shaped_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def fit(tiny, tmp_path):
    from tests.support.fitting import fitter

    return fitter(tiny, tmp_path)


@pytest.fixture
def exported(tmp_path):
    from tests.support.fitting import exporter

    return exporter(tmp_path)


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of a tiny random model that takes images, by family."""
    from tests.support.seeing import write_seeing_model

    return functools.cache(lambda family="idefics3": write_seeing_model(tmp_path_factory.mktemp(family), family))
