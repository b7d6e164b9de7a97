"""The examples, and through them the adapters for JAX and TensorFlow, each with its real framework."""

import io
import json

import pytest

from collector import QueryClient
from collector.proto.v1.tfprof_pb2 import ProfileProto
from tests.client.workers import counts, run_script, summary, top
from tests.daemons import ROOT

EXAMPLES = ROOT / "examples"


def flops(daemon, run):
    with QueryClient(daemon.address) as query:
        return {row.name: row.flops // row.occurrences for row in query.op_metrics(run).db.metrics_db if row.flops}


def source_texts(daemon, run):
    out = io.BytesIO()
    with QueryClient(daemon.address) as query:
        query.export_profile(run, out)
    return " ".join(ProfileProto.FromString(out.getvalue()).id_to_string.values())


def test_plain_python(shared_daemon):
    run_script(EXAMPLES / "plain_python.py", shared_daemon.address)
    assert counts(shared_daemon, "plain-python", "type") == {"Random": 50, "MatMul": 100, "SGD": 50}


def test_unary_only(shared_daemon):
    run_script(EXAMPLES / "unary_only.py", shared_daemon.address)
    assert counts(shared_daemon, "unary-only") == {"prepare/sort": 10, "store/compress": 10}
    assert summary(shared_daemon, "unary-only").incomplete_steps == 0


@pytest.mark.interop
def test_jax(shared_daemon, outside):
    done = run_script(EXAMPLES / "jax_mlp.py", shared_daemon.address, python=outside("jax"))
    assert "opcollector:" not in done.stderr
    profiled = shared_daemon.metric("opcollector_profiled_step_duration_seconds_count", run="jax-mlp")
    assert 3 <= profiled < summary(shared_daemon, "jax-mlp").steps == 50
    rows = top(shared_daemon, "jax-mlp")
    assert any("hidden" in name for name in rows)
    assert (rows["jit_train_step"].count, rows["jit_train_step"].self_ns) == (profiled, 0)
    assert "loss_of" in source_texts(shared_daemon, "jax-mlp")
    products = 2 * (2 * 512 * 128 * 256)  # the hidden layer's, and that of its gradient
    assert products < flops(shared_daemon, "jax-mlp")["jit_train_step"] < 1.1 * products


@pytest.mark.interop
def test_jax_counts_each_call_of_a_program_and_yields_to_the_users_profiler(shared_daemon, outside, run, tmp_path):
    script = f"""
        import jax, jax.numpy as jnp
        from collector import Client, JaxAdapter

        @jax.jit
        def power(x):
            return jax.lax.fori_loop(0, 5, lambda _, y: y @ x, x) + 1

        x = jnp.eye(64)
        with Client(run="{run}", profile_every=1) as client:
            adapter = JaxAdapter(client)
            with jax.profiler.trace("{tmp_path}"), adapter.step():
                power(x).block_until_ready()
            try:
                with adapter.step():
                    result = power(power(power(x)))
                    raise ValueError("diverged")
            except ValueError:
                print("raised")
    """
    done = run_script(script, shared_daemon.address, python=outside("jax"))
    assert (done.stdout, done.stderr.count("opcollector:")) == ("raised\n", 1)
    assert b"jit_power" in next(tmp_path.rglob("*.xplane.pb")).read_bytes()
    assert counts(shared_daemon, run)["jit_power"] == 3
    found = summary(shared_daemon, run)
    assert (found.steps, found.failed_steps) == (2, 1)


@pytest.mark.interop
def test_jax_has_its_compiles_as_vitals_and_leaves_the_profiler_to_pgle(shared_daemon, outside, run):
    script = f"""
        import time, warnings, jax, numpy as np
        from collector import Client, JaxAdapter

        warnings.simplefilter("ignore")  # PGLE finds no kernels on a CPU
        jax.config.update("jax_enable_pgle", True)

        @jax.jit
        def inner(x):
            time.sleep(0.3)  # while it is traced
            return x @ x

        outer = jax.jit(lambda x: inner(x) + 1)
        adapter = JaxAdapter(Client(run="{run}", profile_every=1))
        for size in [4] * 6 + [8]:
            with adapter.step() as traced:
                outer(np.eye(size)).block_until_ready()
            assert not traced
    """
    done = run_script(script, shared_daemon.address, python=outside("jax"))
    assert done.stderr.count("opcollector:") == done.stderr.count("jax_enable_pgle") == 1
    first, *_, settled, recompiled = shared_daemon.json("steps", run)
    assert (first["recompiles"], settled["compile_ns"], recompiled["recompiles"]) == (0, 0, 1)
    assert 0.3e9 < recompiled["compile_ns"] <= recompiled["duration_ns"]
    assert recompiled["cpu_ns"] > 0


@pytest.mark.interop
def test_keras(shared_daemon, outside):
    done = run_script(EXAMPLES / "keras_fit.py", shared_daemon.address, python=outside("tensorflow"))
    assert "opcollector:" not in done.stderr
    profiled = shared_daemon.metric("opcollector_profiled_step_duration_seconds_count", run="keras-fit")
    assert 3 <= profiled < summary(shared_daemon, "keras-fit").steps == 40
    by_type = counts(shared_daemon, "keras-fit", "type")
    assert by_type["ReluGrad"] == profiled
    assert "SyncDevice" not in by_type and "deprecated" not in done.stderr
    assert 2 * 128 * 64 * 256 in flops(shared_daemon, "keras-fit").values()
    assert "keras_fit.py" in source_texts(shared_daemon, "keras-fit")


@pytest.mark.interop
def test_keras_recovers_from_an_interrupted_fit_and_counts_no_step_past_the_data(shared_daemon, outside, run):
    script = f"""
        import keras, numpy as np
        from collector import Client, KerasCallback

        def interrupt(batch, logs):
            raise KeyboardInterrupt

        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        batch = np.ones((2, 4)), np.ones((2, 1))
        with Client(run="{run}", profile_every=1) as client:
            try:
                stopper = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
                model.fit(*batch, verbose=0, callbacks=[stopper, KerasCallback(client)])
            except KeyboardInterrupt:
                callback = KerasCallback(client)
                model.fit((batch for _ in range(2)), verbose=0, validation_data=batch, callbacks=[callback])
                model.fit(*batch, verbose=0, callbacks=[callback])
    """
    done = run_script(script, shared_daemon.address, python=outside("tensorflow"))
    assert "opcollector:" not in done.stderr
    assert counts(shared_daemon, run, "type")["BiasAddGrad"] == summary(shared_daemon, run).steps == 3
    last = shared_daemon.json("steps", run)[-1]
    assert 0 < last["evaluation_ns"] <= last["between_ns"]


@pytest.mark.interop
def test_the_session_hook_and_tensorflows_own_messages(shared_daemon, outside, run):
    script = f"""
        import json, numpy as np, tensorflow.compat.v1 as tf
        from tensorflow.core.framework.step_stats_pb2 import NodeExecStats
        from collector import Client, QueryClient, SessionHook

        tf.disable_eager_execution()
        inputs = tf.placeholder(tf.float32, [None, 32])
        total = tf.reduce_sum(tf.matmul(inputs, tf.Variable(tf.ones([32, 16])), name="product"))
        with Client(run="{run}") as client:
            with tf.train.MonitoredSession(hooks=[SessionHook(client)]) as session:
                results = [float(session.run(total, {{inputs: np.ones([rows, 32])}})) for rows in [8] * 6 + [2]]
            client.record_one_op("cpu:0", NodeExecStats(node_name="theirs", op_end_rel_micros=4), False, "", "T", "")
        print(json.dumps(results))
    """
    done = run_script(script, shared_daemon.address, python=outside("tensorflow"))
    assert "opcollector:" not in done.stderr
    assert json.loads(done.stdout) == [8 * 32 * 16] * 6 + [2 * 32 * 16]
    rows = top(shared_daemon, run)
    assert (rows["product"].count, rows["product"].type, rows["theirs"].total_ns) == (3, "MatMul", 4000)
    assert flops(shared_daemon, run)["product"] == 2 * 8 * 32 * 16
