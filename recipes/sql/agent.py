"""A text-to-SQL agent on LangGraph. It writes a query and runs it, and gets one more try if the database refuses it."""

import sqlite3
from contextlib import closing
from pathlib import Path

from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph

import agl_ray as agl

DATA = Path(__file__).with_name("data")
TRIES = 2
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION}


class State(MessagesState):
    rows: list | None  # None unless the last query ran
    tries: int


def run_query(database: str, query: str) -> list[tuple]:
    """The model writes the query, so it may only read, and only for a moment."""
    with closing(sqlite3.connect(f"{(DATA / database).as_uri()}.db?mode=ro", uri=True)) as connection:
        connection.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
        connection.set_progress_handler(lambda: True, 1_000_000)  # stops it after that many instructions
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)
        return connection.execute(query).fetchmany(1000)


def first_messages(database: str, question: str) -> list[dict[str, str]]:
    ((schema,),) = run_query(database, "SELECT group_concat(sql, char(10)) FROM sqlite_master")
    instructions = f"Answer with one SQLite query, and nothing else.\n{schema}"
    return [{"role": "system", "content": instructions}, {"role": "user", "content": question}]


def answer(model: ChatOpenAI, database: str, question: str) -> list[tuple] | None:
    """The rows that answer the question, or None if no query ran."""

    def write(state: State) -> dict:
        return {"messages": [model.invoke(state["messages"])], "tries": state["tries"] + 1}

    def run(state: State) -> dict:
        try:
            return {"rows": run_query(database, state["messages"][-1].content)}
        except (sqlite3.Error, ValueError) as error:
            return {"messages": [("user", f"That failed: {error}. Write the query again.")]}

    graph = StateGraph(State).add_node(write).add_node(run).add_edge(START, "write").add_edge("write", "run")
    graph.add_conditional_edges(
        "run", lambda state: "write" if state["rows"] is None and state["tries"] < TRIES else END
    )
    return graph.compile().invoke({"messages": first_messages(database, question), "rows": None, "tries": 0})["rows"]


@agl.rollout
def solve(task: dict, llm: agl.LLM) -> None:
    model = ChatOpenAI(base_url=llm.endpoint, api_key=llm.api_key, model=llm.model)
    rows = answer(model, task["database"], task["question"])
    parts = {"correct": float(rows == run_query(task["database"], task["query"])), "runs": float(bool(rows))}
    agl.emit_reward(parts, primary_key="correct")
