"""Database and data libraries that are used at import, as ordinary programs use them."""

import pytest
from support.postgres import postgres

from bulkheads import Child

pytestmark = pytest.mark.slow

ORDERS = """
import os
from sqlalchemy import create_engine, text
from bulkheads import Actor, handler

ENGINE = create_engine(os.environ["ORDERS_URL"])
with ENGINE.connect() as connection:
    CONNECTED_AT_IMPORT = connection.scalar(text("select pg_backend_pid()"))

class Orders(Actor):
    @handler
    def of(self, customer: int) -> dict:
        query = "select :customer * 100 + n, pg_backend_pid(), pg_sleep(0.005) from generate_series(1, 3) n"
        with ENGINE.connect() as connection:
            rows = connection.execute(text(query), {"customer": customer}).all()
        assert rows[0][1] == CONNECTED_AT_IMPORT
        return {"orders": [row[0] for row in rows], "backend": rows[0][1], "pid": os.getpid()}

    @handler
    def terminate(self, backend: int) -> bool:
        with ENGINE.connect() as connection:
            return connection.scalar(text("select pg_terminate_backend(:pid, 30000)"), {"pid": backend})
"""

CLUSTERS = """
import os
{first}
import numpy
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_info
from bulkheads import Actor, handler

RNG = numpy.random.default_rng()
POINTS = numpy.concatenate([RNG.normal(centre, 0.1, (2000, 4)) for centre in (0, 10)])
MODEL = KMeans(2, n_init=1).fit(POINTS)

class Clusters(Actor):
    @handler
    def fit(self) -> dict:
        centres = KMeans(2, n_init=1).fit(POINTS).cluster_centers_[:, 0]
        threads = {{pool["user_api"]: pool["num_threads"] for pool in threadpool_info()}}
        return {{"centres": sorted(round(float(x)) for x in centres), "drawn": RNG.random(), **threads}}
"""

FRAMES = """
import polars
from bulkheads import Actor, handler

FRAME = polars.DataFrame({"key": [n % 4 for n in range(100_000)], "value": [1] * 100_000})

def totals():
    return FRAME.lazy().group_by("key").agg(polars.col("value").sum()).collect()["value"].to_list()

AT_IMPORT = totals()

class Frames(Actor):
    @handler
    def totals(self) -> list[int]:
        return totals()
"""


@pytest.fixture(scope="module")
def database():
    with postgres() as url:
        yield url


@pytest.fixture
def modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, text: (tmp_path / f"{name}.py").write_text(text)


@pytest.fixture
def orders(database, modules, monkeypatch):
    monkeypatch.setenv("ORDERS_URL", database)
    modules("orders", ORDERS)
    return "orders:Orders"


def test_each_replica_has_its_own_connection_and_each_caller_its_own_rows(orders, run):
    node = run(Child("orders", orders, replicas=3, max_attempts=1))
    replies = [node.ref("orders").submit("of", customer) for customer in range(90)]
    answers = [reply.result(60) for reply in replies]
    assert [answer["orders"] for answer in answers] == [
        [n * 100 + 1, n * 100 + 2, n * 100 + 3] for n in range(90)
    ]
    assert len({answer["backend"] for answer in answers}) == len({answer["pid"] for answer in answers}) == 3


def test_a_restart_heals_a_connection_that_the_server_ended(orders, run):
    node = run(Child("orders", orders), Child("admin", orders))
    before = node.ref("orders").call("of", 1)
    assert node.ref("admin").call("terminate", before["backend"])
    after = node.ref("orders").call("of", 2)
    assert after["orders"] == [201, 202, 203]
    assert after["pid"] != before["pid"] and after["backend"] != before["backend"]


def test_openmp_that_was_used_at_import_works_with_the_threads_that_its_module_chose(
    modules, run, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    modules("single", CLUSTERS.format(first="os.environ['OMP_NUM_THREADS'] = '1'"))
    modules("double", CLUSTERS.format(first=""))
    node = run(
        *(
            Child(name, f"{name}:Clusters", handler_timeout_s=30, max_attempts=1)
            for name in ("single", "double")
        )
    )
    single, double = node.ref("single").call("fit"), node.ref("double").call("fit")
    node.restart("double")
    again = node.ref("double").call("fit")
    assert single["centres"] == double["centres"] == again["centres"] == [0, 10]
    assert (single["openmp"], single["blas"], double["openmp"]) == (1, 1, 2)
    assert double["drawn"] != again["drawn"]


def test_polars_that_was_used_at_import_works(modules, run):
    modules("frames", FRAMES)
    node = run(Child("frames", "frames:Frames", handler_timeout_s=30, max_attempts=1))
    assert node.ref("frames").call("totals") == [25_000] * 4
    node.restart("frames")
    assert node.ref("frames").call("totals") == [25_000] * 4
