import pytest

from infra import ui
from infra.tracking.store import Store


@pytest.mark.parametrize(("flags", "port"), [([], 5000), (["--dev", "--port", "7000"], 7000), (["--port=80"], 80)])
def test_the_address_is_that_of_our_experiments_runs(flags, port):
    store = Store.from_environment()
    store.create()
    page = ui.runs_page(store, flags)
    experiment = store.open()[0].get_experiment_by_name("unireco").experiment_id
    assert page == f"http://127.0.0.1:{port}/#/experiments/{experiment}/runs?workflowType=machine_learning"
