"""Jobs, task readers and the executor, without a server."""

import threading

import pytest

import agl_ray as agl
from agl_ray import swarm
from agl_ray.cli.serve import _train
from agl_ray.swarm import AgentJetJob, PeriodicDrainThreadPoolExecutor, SwarmClient, SwarmStopped, Task, client
from agl_ray.swarm.job import JobValues
from agl_ray.swarm.server.scheduler import RunScheduler, Settings
from tests.support.runs import free_port

YAML = """
ajet:
  model: {path: some/model}
  data: {train_batch_size: 8}
  rollout: {num_repeat: 6, user_workflow: "my.module->Workflow"}
  experiment_dir: /elsewhere
"""


def test_arguments_override_the_yaml_and_only_training_values_are_sent(tmp_path, caplog):
    (tmp_path / "job.yaml").write_text(YAML)
    job = AgentJetJob(base_yaml_config=tmp_path / "job.yaml", num_repeat=2, lr=None)
    assert (job.model, job.batch_size, job.num_repeat, job.lr, job.n_gpu) == ("some/model", 8, 2, 1e-6, 8)
    assert job.values() == {"model": "some/model", "batch_size": 8, "num_repeat": 2}
    assert "rollout.user_workflow" in caplog.text
    assert "experiment_dir" in caplog.text
    with pytest.raises(agl.InputError, match="batch_size"):
        AgentJetJob(batch_size=0)
    with pytest.raises(TypeError, match="takes no batchsize"):
        AgentJetJob(batchsize=1)


def test_a_run_that_fails_after_sigterm_ends_the_server_too(tiny, monkeypatch):
    def fails_as_it_stops(algorithm, spec, controls):
        controls.finish.set()
        raise OSError("injected")

    monkeypatch.setattr("agl_ray.algorithm.weight_training.launch", fails_as_it_stops)
    engine = RunScheduler(settings := Settings(None, [f"model.name={tiny()}"]))
    engine.start(None)
    with pytest.raises(SystemExit, match="as it was being stopped: injected"):
        engine.run(lambda order: _train(settings, None, None, order))


@pytest.mark.parametrize(
    ("overrides", "job", "gpus", "expected"),
    [
        ([], {}, 0, (1, 1, None, None)),
        ([], {}, 4, (4, 4, None, None)),
        ([], {"n_gpu": 2, "max_response_length": 64}, 4, (2, 2, 64, None)),
        (["learner.ranks=2", "sampler.max_tokens=9"], {}, 4, (2, 1, 9, None)),
        (["sampler.tensor_parallel=2"], {}, 8, (8, 4, None, None)),
        (["sampler.share_gpus=false"], {"n_gpu": 3}, 4, (2, 1, None, None)),
        ([], {"max_prompt_length": 3000, "max_response_length": 100}, 0, (1, 1, 100, 512)),
    ],
)
def test_what_a_job_leaves_unset_is_fitted_to_the_server(tiny, overrides, job, gpus, expected):
    config = Settings(None, overrides).fitted(JobValues(model=str(tiny()), **job), False, gpus)
    sampler = config.sampler
    assert (config.learner.ranks, sampler.replicas, sampler.max_tokens, sampler.max_context) == expected


def test_each_run_of_a_server_has_its_own_place_for_copies(tiny):
    settings = Settings(None, ["run.checkpoint_url=s3://bucket/runs/"])
    runs = [settings.fitted(JobValues(model=str(tiny()), batch_size=size), False, 0).run for size in (1, 2)]
    assert [run.checkpoint_url for run in runs] == [f"s3://bucket/{run.dir}" for run in runs]
    assert runs[0].dir != runs[1].dir


def read(file):
    files = swarm.JsonlDatasetFile(training=swarm.JsonlTrainingFp(file_path=str(file)))
    return swarm.RouterTaskReader("jsonl_dataset_file", swarm.AjetTaskReader(jsonl_dataset_file=files))


def test_tasks_are_read_whole_and_a_bad_line_is_named(tmp_path):
    file = tmp_path / "tasks.txt"
    file.write_text('{"main_query": "é", "task_id": 7, "answer": 1}\n\n"bare"\n', encoding="utf-8-sig", newline="\r\n")
    expected = [Task(main_query="é", task_id="7", metadata={"answer": 1}), Task(main_query="bare")]
    assert read(file).get_training_tasks() == list(read(file).generate_training_tasks()) == expected
    assert read(file).get_validation_tasks() == []
    for text, named in [('"a"\n{oops', "line 2"), ('{"metadata": 3}', "task 1: metadata"), ("", "no tasks")]:
        file.write_text(text)
        with pytest.raises(agl.InputError, match=named):
            read(file).get_training_tasks()


def test_the_executor_drains_after_each_round_and_retries():
    failed, running, most = set(), threading.Semaphore(2), []

    def job(number):
        most.append(running.acquire(blocking=False))
        running.release()
        if number == 1 and not failed:
            failed.add(number)
            raise OSError
        return number

    with PeriodicDrainThreadPoolExecutor(workers=3, max_parallel=2) as executor:
        drained = [executor.submit_with_periodic_drain(fn=job, number=number)[1] for number in range(7)]
    assert drained == [[], [], [], [0, 1, 2], [], [], [3, 4, 5]]
    assert (len(most), all(most)) == (8, True)


def test_the_executor_does_not_retry_once_the_swarm_has_stopped():
    def job():
        raise SwarmStopped

    executor = PeriodicDrainThreadPoolExecutor(workers=1, block_first_run=True)
    assert executor.submit_with_periodic_drain(job)[0].done()
    with pytest.raises(SwarmStopped):
        executor.submit_with_periodic_drain(job)


def test_a_server_that_is_not_there_is_a_runtime_error(monkeypatch):
    monkeypatch.setattr(client, "_CONNECT_WAIT_S", 0)
    absent = SwarmClient(f"http://127.0.0.1:{free_port()}")
    with pytest.raises(RuntimeError, match="agl serve"):
        absent.auto_sync_train_config_and_start_engine(AgentJetJob())
    absent.abort_episode("any")
    with pytest.raises(agl.InputError, match="not the URL"):
        SwarmClient("localhost:10086")
