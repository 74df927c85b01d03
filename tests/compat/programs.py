"""Programs for Agent Lightning 0.3's API: python -m tests.compat.programs PACKAGE PROGRAM OUTPUT_FILE

Each returns what it saw, without ids and times. Only the name of the package differs between the two runs.
"""

import asyncio
import enum
import importlib
import itertools
import json
import multiprocessing
import os
import socket
import sys
import threading
from pathlib import Path

from openai import AsyncOpenAI, OpenAI
from opentelemetry.sdk.trace import TracerProvider
from pydantic import TypeAdapter

from tests.support.upstream import upstream

PROGRAMS = ("store", "store_over_http", "emitters", "runner", "tracing", "proxy", "trainer", "split", "apo")
PROGRAMS += ("helpers", "repeated_spans", "own_strategy")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def prompt(text="Say {task}"):
    return {"prompt": agl.PromptTemplate(template=text, engine="f-string")}


async def raised(awaitable):
    try:
        await awaitable
    except Exception as error:
        return type(error).__mro__[-4].__name__  # its family, such as ValueError


async def store(store=None):
    store, seen = store or agl.InMemoryLightningStore(), {}
    first = await store.add_resources(prompt("one"))
    retry = agl.RolloutConfig(max_attempts=2, retry_condition=["failed"])
    a = await store.enqueue_rollout({"n": 1}, mode="train", config=retry, metadata={"k": "v"})
    await store.update_resources("mine", prompt("two"))
    latest = await store.update_resources("mine", prompt("three"))
    b, c = await store.enqueue_many_rollouts([agl.EnqueueRolloutRequest(input=n) for n in ("b", "c")])
    names = {a.rollout_id: "a", b.rollout_id: "b", c.rollout_id: "c"}
    seen["pinned"] = [a.resources_id == first.resources_id, b.resources_id, latest.version, b.metadata, a.status]

    taken = await store.dequeue_rollout(worker_id="w")
    ids = taken.rollout_id, taken.attempt.attempt_id
    seen["taken"] = [taken.input, taken.status, taken.attempt.sequence_id, (await store.get_worker_by_id("w")).status]
    for name in ("alpha", "beta"):
        place = {"rollout_id": ids[0], "attempt_id": ids[1], "sequence_id": await store.get_next_span_sequence_id(*ids)}
        await store.add_span(span := agl.Span.from_attributes(attributes={"x": [1, 2]}, name=name, **place))
    seen["running"] = [(await store.get_rollout_by_id(ids[0])).status, await store.add_span(span)]
    await store.update_attempt(*ids, status="failed")
    seen["retry"] = [(await store.get_rollout_by_id(ids[0])).status, (await store.get_worker_by_id("w")).status]
    seen["order"] = [
        (names[each.rollout_id], each.attempt.sequence_id) for each in await store.dequeue_many_rollouts(limit=9)
    ]
    seen["sequence"] = await store.get_next_span_sequence_id(
        ids[0], (await store.get_latest_attempt(ids[0])).attempt_id
    )
    await store.update_attempt(ids[0], "latest", status="succeeded")
    await store.update_rollout(c.rollout_id, status="cancelled", metadata={"why": "test"})

    done = await store.wait_for_rollouts(rollout_ids=[c.rollout_id, b.rollout_id, a.rollout_id], timeout=0)
    seen["done"] = [(names[each.rollout_id], each.status, each.end_time is not None, each.metadata) for each in done]
    page = await store.query_rollouts(sort_by="start_time", sort_order="desc", limit=1, offset=2)
    seen["page"] = [
        [names[each.rollout_id] for each in page],
        page.total,
        page.limit,
        page.offset,
        type(page[0]).__name__,
    ]
    either = await store.query_rollouts(status_in=["cancelled"], rollout_id_in=[b.rollout_id], filter_logic="or")
    seen["either"] = sorted(names[each.rollout_id] for each in either)
    seen["attempts"] = [each.status for each in await store.query_attempts(ids[0])]
    seen["spans"] = [(each.name, each.sequence_id, each.attributes) for each in await store.query_spans(ids[0])]
    seen["filtered"] = [
        len(await store.query_spans(ids[0], **how)) for how in ({"attempt_id": "latest"}, {"name_contains": "et"})
    ]
    seen["unknown"] = [
        await store.get_rollout_by_id("ro-none"),
        await store.get_resources_by_id("none"),
        await store.dequeue_rollout(),
    ]
    seen["totals"] = {
        key: value for key, value in (await store.statistics()).items() if key in ("total_rollouts", "total_spans")
    }
    return seen


async def store_over_http():
    server = agl.LightningStoreServer(agl.InMemoryLightningStore(thread_safe=True), "127.0.0.1", free_port())
    await server.start()
    client = agl.LightningStoreClient(server.endpoint)
    try:
        return await store(client)
    finally:
        await client.close()
        await server.stop()


async def one_step(agent, tracer=None, resources=None, hooks=None, store=None):
    store, runner = (
        store or agl.InMemoryLightningStore(thread_safe=True),
        agl.LitAgentRunner[str](tracer=tracer or agl.OtelTracer()),
    )
    with runner.run_context(agent=agent, store=store, hooks=hooks):
        rollout = await runner.step("hi", resources=resources or prompt(), mode="train")
    return rollout, list(await store.query_spans(rollout.rollout_id, "latest"))


async def emitters():
    otel = importlib.import_module(f"{agl.__name__}.utils.otel")

    @agl.rollout
    def agent(task, prompt_template):
        @agl.operation
        def add(a, b=2, *more):
            agl.emit_message(prompt_template.format(task=task), attributes=otel.make_tag_attributes(["x", "y"]))
            return {"sum": a + b}

        add(1, 2, 3)
        with agl.operation(name="block", step=3) as block:
            block.set_input("first", flag=True)
            block.set_output([1, 2])
        for value in (7, True, b"\x00", {"a": [1, None]}):
            agl.emit_object(value)
        agl.emit_annotation({"deep": {"list": [{"k": 1}], "plain": ["a", "b"]}})
        agl.emit_reward({"side": 2, "main": 1}, primary_key="main", attributes=otel.make_link_attributes({"step": "3"}))
        thread = threading.Thread(target=agl.emit_reward, args=(0.25,))
        thread.start()
        thread.join()

    _, spans = await one_step(agent)
    by_id = {span.span_id: span.name for span in spans}
    return {
        "spans": [(span.sequence_id, span.name, span.attributes, by_id.get(span.parent_id)) for span in spans],
        "objects": [repr(agl.get_object_value(span)) for span in spans],
        "messages": [agl.get_message_value(span) for span in spans],
        "parts": [
            [(part.name, part.value) for part in agl.get_rewards_from_span(span)]
            for span in agl.find_reward_spans(spans)
        ],
        "final": agl.find_final_reward(spans),
    }


async def runner():
    events, store = [], agl.InMemoryLightningStore()

    class Notes(agl.Hook):
        async def on_rollout_start(self, *, agent, runner, rollout):
            events.append(f"start {rollout.input} {runner.get_worker_id()}")

        async def on_trace_start(self, *, agent, runner, tracer, rollout):
            raise KeyError("ignored")

        async def on_trace_end(self, *, agent, runner, tracer, rollout):
            events.append("trace end")

        async def on_rollout_end(self, *, agent, runner, rollout, spans):
            events.append("end")

    class Counts(agl.LitAgent[str]):
        count = 0

        async def training_rollout_async(self, task, resources, rollout):
            self.count += 1
            return {"number": self.count, "nothing": None, "empty": [], "text": "no"}[task]

        async def validation_rollout_async(self, task, resources, rollout):
            return [agl.emit_reward(-1.0, propagate=False)]

    await store.add_resources(prompt())
    work = [
        ("number", "train"),
        ("nothing", "train"),
        ("empty", "train"),
        ("text", "train"),
        ("raises", "train"),
        ("number", None),
    ]
    queued = [await store.enqueue_rollout(task, mode) for task, mode in work]
    agent, runner = Counts(), agl.LitAgentRunner(agl.OtelTracer(), max_rollouts=len(work))
    with runner.run_context(agent=agent, store=store, hooks=[Notes()]):
        await runner.iter()
        error = await raised(runner.step("raises", mode="train"))
    return {
        "events": events,
        "count": agent.count,
        "error": error,
        "statuses": [(await store.get_rollout_by_id(each.rollout_id)).status for each in queued],
        "rewards": [agl.find_final_reward(await store.query_spans(each.rollout_id)) for each in queued],
    }


async def tracing():
    from opentelemetry import trace

    @agl.rollout
    def team(task, llm):
        client = OpenAI(base_url=llm.endpoint, api_key="dummy")
        for name, reward in (("writer", 0.5), ("critic", 1.0)):
            with trace.get_tracer("team").start_as_current_span(name, attributes={"agent.name": name}):
                client.chat.completions.create(model=llm.model, messages=[{"role": "user", "content": name}])
            agl.emit_reward(reward)

    with upstream() as server:
        _, spans = await one_step(team, agl.AgentOpsTracer(), {"llm": agl.LLM(endpoint=server.url, model="m")})

    def triplets(**options):
        return [
            (
                each.metadata["agent_name"],
                each.prompt["raw_content"],
                each.response["raw_content"][0]["content"],
                each.reward,
            )
            for each in agl.TracerTraceToTriplet(**options).adapt(spans)
        ]

    chats = [[(each["role"], each["content"]) for each in chat["messages"]] for chat in agl.TraceToMessages()(spans)]
    return {
        "all": triplets(),
        "writer": triplets(agent_match="writ"),
        "critic": triplets(agent_match="crit"),
        "chats": chats,
    }


async def proxy():
    @agl.rollout
    async def agent(task, llm):
        client, messages = AsyncOpenAI(base_url=llm.endpoint, api_key="dummy"), [{"role": "user", "content": task}]
        reply = await client.chat.completions.create(model=llm.model, messages=messages)
        chunks = await client.chat.completions.create(model=llm.model, messages=messages * 2, stream=True)
        streamed = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks if chunk.choices])
        await asyncio.sleep(2 * (agl.__name__ != "agl_ray"))  # its proxy records some time after it answers
        return float(streamed == reply.choices[0].message.content)

    server = agl.LightningStoreServer(agl.InMemoryLightningStore(thread_safe=True), "127.0.0.1", free_port())
    await server.start()
    with upstream() as backend:
        proxy = agl.LLMProxy(free_port(), [backend.entry], server, host="127.0.0.1")
        await proxy.start()
        backend.requests.clear()  # there, starting sends the model a health check
        try:
            resource = proxy.as_resource(sampling_parameters={"temperature": 0.5})
            _, spans = await one_step(agent, resources={"main_llm": resource}, store=server)
        finally:
            await proxy.stop()
            await server.stop()
    return {
        "resource": [
            type(resource).__name__,
            resource.model,
            resource.endpoint.rpartition(":")[0],
            resource.sampling_parameters,
        ],
        "triplets": [
            (each.prompt, each.response, each.reward, each.metadata) for each in agl.LlmProxyTraceToTriplet()(spans)
        ],
        "sent": [(body["model"], bool(body.get("stream"))) for body in backend.requests],
    }


def lengths(task, prompt_template):
    return len(prompt_template.format(task=task))


async def rewards_of(store, tasks):
    ids = [(await store.enqueue_rollout(task, "train")).rollout_id for task in tasks]
    while len(await store.wait_for_rollouts(rollout_ids=ids, timeout=0)) < len(ids):
        await asyncio.sleep(0.1)
    return [agl.find_final_reward(await store.query_spans(each, "latest")) for each in ids]


def trainer():
    seen = {}

    @agl.algo
    async def compare(*, store, train_dataset, initial_resources):
        for name, resources in (("given", initial_resources), ("longer", prompt("Please say {task}"))):
            await store.add_resources(resources)
            seen[name] = await rewards_of(store, train_dataset)

    options = {
        "tracer": agl.OtelTracer(),
        "initial_resources": prompt(),
        "runner": {"type": f"{agl.__name__}.LitAgentRunner", "poll_interval": 0.1},
    }
    agl.Trainer(algorithm=compare, n_workers=2, port=free_port(), **options).fit(
        agl.rollout(lengths), ["a", "bb", "ccc"]
    )
    dry = agl.Trainer(algorithm=agl.Baseline(polling_interval=0.1), port=free_port(), **options)
    dry.dev(agl.rollout(lengths), ["a", "b"], val_dataset=["v"])
    seen["dev"] = [
        (each.input, each.mode, each.status, each.resources_id) for each in asyncio.run(dry.store.query_rollouts())
    ]
    return seen


def own_strategy():
    seen = {}

    class OneLoop(agl.ExecutionStrategy):
        def execute(self, algorithm, runner, store):
            async def both():
                event = agl.ThreadingEvent()
                running = asyncio.create_task(runner(store, 0, event))
                await algorithm(store, event)
                event.set()
                await running

            asyncio.run(both())

    @agl.algo
    async def once(*, store, train_dataset, initial_resources):
        await store.add_resources(initial_resources)
        seen["rewards"] = await rewards_of(store, train_dataset)

    runner = {"type": f"{agl.__name__}.LitAgentRunner", "poll_interval": 0.1}
    options = {"tracer": agl.OtelTracer(), "initial_resources": prompt(), "runner": runner}
    agl.Trainer(algorithm=once, strategy=OneLoop(), **options).fit(agl.rollout(lengths), ["a", "bb"])
    return seen


def work_for(client, count):
    runner = agl.LitAgentRunner(agl.OtelTracer(), max_rollouts=count, poll_interval=0.1)
    with runner.run_context(agent=agl.rollout(lengths), store=client):
        asyncio.run(runner.iter())


async def split():
    server = agl.LightningStoreServer(agl.InMemoryLightningStore(thread_safe=True), "127.0.0.1", port := free_port())
    client = agl.LightningStoreClient(f"http://127.0.0.1:{port}")
    runners = [multiprocessing.get_context("fork").Process(target=work_for, args=(client, 2)) for _ in range(2)]
    for each in runners:
        each.start()
    await server.start()
    try:
        await client.add_resources(prompt())
        rewards = await rewards_of(client, ["a", "bb", "ccc", "dddd"])
        for each in runners:
            await asyncio.to_thread(each.join)
        return [rewards, [each.exitcode for each in runners]]
    finally:
        await client.close()
        await server.stop()


def apo():
    with upstream(reply=lambda body: "A far longer {task}" if body["model"] == "editor" else "Too short.") as server:
        client = AsyncOpenAI(base_url=server.url, api_key="dummy")
        search = module("algorithm.apo").APO[str](
            client, gradient_model="critic", apply_edit_model="editor", beam_width=1, branch_factor=2, beam_rounds=1
        )
        runner = agl.LitAgentRunner(agl.OtelTracer(), poll_interval=0.1)
        trainer = agl.Trainer(
            algorithm=search, adapter=agl.TraceToMessages(), initial_resources=prompt(), runner=runner, port=free_port()
        )
        trainer.fit(agl.rollout(lengths), ["a", "b"], val_dataset=["v", "w"])
    versions = sorted(each.resources_id for each in asyncio.run(trainer.store.query_resources()))
    return [search.get_best_prompt().template, [body["model"] for body in server.requests], versions]


def module(path):
    return importlib.import_module(f"{agl.__name__}.{path}")


def result_or_error(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return type(error).__mro__[-4].__name__


def conventions():
    semconv, otel = module("semconv"), module("utils.otel")
    seen = {name: value for name, value in vars(semconv).items() if name.startswith("AGL_")}
    for name, kind in (vars(semconv) | vars(module("env_var"))).items():
        if isinstance(kind, enum.EnumType):
            seen[name] = {member.name: member.value for member in kind}
    span = agl.Span.from_core_fields(agl.emit_reward(2.0, propagate=False))
    links = otel.extract_links_from_attributes(otel.make_link_attributes({"step": "1"}))
    seen["models"] = [
        agl.get_rewards_from_span(span) == [semconv.RewardPydanticModel(name="primary", value=2)],
        links == [semconv.LinkPydanticModel(key_match="step", value_match="1")],
    ]
    return seen


def variables():
    env_var, seen = module("env_var"), {}
    variable = env_var.LightningEnvVar.AGL_SERVER_PORT
    for text in ("0", " Yes ", "12", "", None):
        os.environ.pop(variable.value, None)
        if text is not None:
            os.environ[variable.value] = text
        seen[repr(text)] = [
            result_or_error(getattr(env_var, f"resolve_{kind}_env_var"), variable, *arguments)
            for kind, override, fallback in (("bool", False, True), ("int", 0, 7), ("str", "", "fallback"))
            for arguments in ((), (None, fallback), (override, fallback))
        ]
    return seen


async def decorated_methods():
    utils = module("algorithm.utils")

    class Proxy:
        running = False

        def is_running(self):
            return self.running

        async def start(self):
            self.running = True

        async def stop(self):
            self.running = False

    async def report(self, store, proxy, task):
        return [store is self.get_store(), proxy and proxy.running, task]

    algorithm, seen = agl.Algorithm(), []
    algorithm.set_store(agl.InMemoryLightningStore())
    seen.append(await raised(utils.with_llm_proxy(required=True)(utils.with_store(report))(algorithm, "x")))
    seen.append(await utils.with_llm_proxy()(utils.with_store(report))(algorithm, task="x"))
    algorithm.set_llm_proxy(proxy := Proxy())
    for proxy.running, auto_start in itertools.product((False, True), repeat=2):
        method = utils.with_llm_proxy(auto_start=auto_start)(utils.with_store(report))
        seen.append([await method(algorithm, "x"), proxy.running, method.__name__])
    return seen


async def helpers():
    seen = {"conventions": conventions(), "variables": variables(), "methods": await decorated_methods()}
    for size in (2, 3, 6, 9):
        batches = list(itertools.islice(module("algorithm.utils").batch_iter_over_dataset(list("abcdef"), size), 30))
        epoch = sorted(itertools.chain(*batches))[:: len(batches) * min(size, 6) // 6]
        seen[f"batches of {size}"] = [sorted({len(set(batch)) for batch in batches}), epoch]
    uneven = itertools.islice(module("algorithm.utils").batch_iter_over_dataset("abcde", 3), 50)
    seen["uneven batches"] = sorted({(len(batch), len(set(batch))) for batch in uneven})

    get_provider = module("utils.otel").get_tracer_provider
    seen["provider"] = [result_or_error(get_provider)]
    with agl.OtelTracer().lifespan(agl.InMemoryLightningStore()):
        seen["provider"] += [isinstance(get_provider(inspect=inspect), TracerProvider) for inspect in (True, False)]

    resource = TypeAdapter(agl.ResourceUnion).validate_python(prompt()["prompt"].model_dump())
    seen["types"] = [type(resource).__name__, TypeAdapter(agl.TaskInput).validate_python({"any": [1]})]
    loggers = (
        agl.setup_module_logging("DEBUG", name="mine", color=False),
        agl.setup_module_logging(name="quiet", console=False, propagate=True),
    )
    seen["loggers"] = [(each.name, each.level, each.propagate, len(each.handlers)) for each in loggers]
    paths = {"store.base": "LightningStore", "store.memory": "InMemoryLightningStore"}
    paths |= {"store.client_server": "LightningStoreClient", "tracer.agentops": "AgentOpsTracer"}
    seen["paths"] = [getattr(module(path), name) is getattr(agl, name) for path, name in paths.items()]
    return seen


async def repeated_spans():
    """A span with a repeated id is dropped, but it still uses up its sequence id."""
    store = agl.InMemoryLightningStore()
    rollout = await store.start_rollout("task")
    ids = {"rollout_id": rollout.rollout_id, "attempt_id": rollout.attempt.attempt_id}

    def span(span_id, sequence_id):
        return agl.Span.from_attributes(attributes={}, span_id=span_id, sequence_id=sequence_id, **ids)

    await store.add_span(span("a", 1))
    seen = {"single": [await store.add_span(span("a", 5)), await store.get_next_span_sequence_id(**ids)]}
    stored = await store.add_many_spans([span("b", 7), span("a", 8), span("c", 9), span("c", 10)])
    seen["many"] = [each.sequence_id for each in stored]
    finished = TracerProvider().get_tracer("test").start_span("once")
    finished.end()
    first, again = [await store.add_otel_span(readable_span=finished, **ids) for _ in range(2)]
    return seen | {"otel": [first.sequence_id, again]}


if __name__ == "__main__":
    agl = importlib.import_module(sys.argv[1])
    result = globals()[sys.argv[2]]()
    Path(sys.argv[3]).write_text(json.dumps(asyncio.run(result) if asyncio.iscoroutine(result) else result, indent=1))
