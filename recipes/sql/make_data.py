"""Writes two small databases into data/, with questions about each and a few worked examples."""

import json
import random
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import product

from agent import DATA, first_messages

ROWS = 400
SIZES = {"examples": 24, "val": 48, "test": 64}  # of each database. The other questions are for training
# A database's table, the values of each text column, and the range of each number.
DATABASES = {
    "hr": (
        "employees",
        {
            "department": ["Sales", "Finance", "Legal", "Support", "Research", "Design", "Security", "Marketing"],
            "city": ["Paris", "Oslo", "Lima", "Tokyo", "Cairo", "Denver", "Madrid", "Sydney"],
        },
        {"salary": range(30_000, 90_000, 10), "age": range(20, 66)},
    ),
    "shop": (
        "products",
        {
            "category": ["Toys", "Books", "Tools", "Garden", "Music", "Sports", "Kitchen", "Games"],
            "colour": ["Red", "Blue", "Green", "Black", "White", "Yellow", "Orange", "Purple"],
        },
        {"price": range(5, 500), "stock": range(1000)},
    ),
}
SUMMARIES = {"average": "AVG", "highest": "MAX", "lowest": "MIN", "total": "SUM"}
COMPARISONS = {"above": ">", "below": "<"}


def write_database(name: str, chance: random.Random) -> None:
    table, texts, numbers = DATABASES[name]
    columns = ["name TEXT", *(f"{each} TEXT" for each in texts), *(f"{each} INT" for each in numbers)]
    rows = [[f"{name}-{row}", *map(chance.choice, (texts | numbers).values())] for row in range(ROWS)]
    (DATA / f"{name}.db").unlink(missing_ok=True)
    with closing(sqlite3.connect(DATA / f"{name}.db")) as connection, connection:
        connection.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
        connection.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})", rows)


def questions(name: str) -> Iterator[tuple[str, str]]:
    """Each with its query. A question gives a value, such as Oslo, but not the column that has it."""
    table, texts, numbers = DATABASES[name]
    filters = {value: f"{column} = '{value}'" for column, values in texts.items() for value in values}
    for (value, where), (number, span) in product(filters.items(), numbers.items()):
        for word, function in SUMMARIES.items():
            yield (
                f"What is the {word} {number} of {value} {table}?",
                f"SELECT {function}({number}) FROM {table} WHERE {where}",
            )
        for word, order in (("highest", "DESC"), ("lowest", "ASC")):
            query = f"SELECT name FROM {table} WHERE {where} ORDER BY {number} {order} LIMIT 1"
            yield f"Which of the {value} {table} has the {word} {number}?", query
        for (word, sign), limit in product(COMPARISONS.items(), (span[len(span) // 3], span[2 * len(span) // 3])):
            query = f"SELECT COUNT(*) FROM {table} WHERE {where} AND {number} {sign} {limit}"
            yield f"How many {value} {table} have {number} {word} {limit}?", query


def write_lines(name: str, rows: list[dict]) -> None:
    (DATA / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def as_conversation(task: dict) -> dict:
    asked = first_messages(task["database"], task["question"])
    return {"messages": [*asked, {"role": "assistant", "content": task["query"]}]}


if __name__ == "__main__":
    DATA.mkdir(exist_ok=True)
    for name in DATABASES:
        write_database(name, chance := random.Random(name))
        tasks = [{"database": name, "question": question, "query": query} for question, query in questions(name)]
        chance.shuffle(tasks)
        for split, size in SIZES.items():
            chosen, tasks = tasks[:size], tasks[size:]
            write_lines(f"{name}-{split}", list(map(as_conversation, chosen)) if split == "examples" else chosen)
        write_lines(f"{name}-train", tasks)
        print(f"{name}: {len(tasks)} questions for training, and", ", ".join(f"{n} {s}" for s, n in SIZES.items()))
