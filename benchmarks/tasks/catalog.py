"""The tuning set: 24 tasks with generated data, four in each category."""

import csv
import io
import json
import math
import random
import sqlite3
from collections import Counter
from dataclasses import dataclass, field

API_HOST = "api.tasks.test"
TOKEN = "a-dummy-token-for-the-tasks"
CITIES = ("Lisbon", "Nairobi", "Osaka", "Quito", "Tromso")
PARTS = ("bolt", "gasket", "hinge", "pulley", "rivet", "spring")


@dataclass
class Task:
    """A task. It is solved if `expected` is a word of the output of `check`, or else of the final answer."""

    prompt: str
    expected: object
    files: dict = field(default_factory=dict)
    check: str | None = None
    # The skill's description and its files.
    skill: tuple | None = None
    # The mock API's JSON responses, by path.
    api: dict | None = None


def format_csv(header, rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def generate_table_tasks(random_generator):
    rows = [
        (n, random_generator.choice(CITIES), random_generator.choice(PARTS), random_generator.randrange(1, 90))
        for n in range(300)
    ]
    header = ("shipment", "destination", "part", "units")
    comma_files, semicolon_files = (
        {"shipments.csv": format_csv(header, rows)},
        {"shipments.csv": format_csv(header, rows, ";")},
    )
    by_part = Counter()
    for _, _, part, units in rows:
        by_part[part] += units
    yield Task(
        "How many units went to Osaka, in shipments.csv?", sum(r[3] for r in rows if r[1] == "Osaka"), comma_files
    )
    yield Task("Which part has the most units in total, in shipments.csv?", by_part.most_common(1)[0][0], comma_files)
    yield Task(
        "How many shipments in shipments.csv have more than 60 units?", sum(r[3] > 60 for r in rows), semicolon_files
    )
    prompt = "Save the rows of shipments.csv that went to Quito, with the header, as quito.csv."
    yield Task(prompt, 1 + sum(r[1] == "Quito" for r in rows), semicolon_files, check="wc -l < quito.csv")


def generate_database_tasks(random_generator):
    depots = list(enumerate(CITIES))
    stock = [
        (random_generator.randrange(5), random_generator.choice(PARTS), random_generator.randrange(1, 500))
        for _ in range(200)
    ]
    database = sqlite3.connect(":memory:")
    database.executescript(
        "CREATE TABLE depot (id INTEGER, city TEXT); CREATE TABLE stock (depot_id INTEGER, part TEXT, qty INTEGER)"
    )
    database.executemany("INSERT INTO depot VALUES (?, ?)", depots)
    database.executemany("INSERT INTO stock VALUES (?, ?, ?)", stock)
    database.commit()
    files, totals = (
        {"depots.db": database.serialize()},
        [sum(qty for depot_id, _, qty in stock if depot_id == id) for id, _ in depots],
    )
    yield Task(
        "How many rivets are in stock altogether, in depots.db?", sum(q for _, p, q in stock if p == "rivet"), files
    )
    yield Task("What is the total quantity in stock in Nairobi, in depots.db?", totals[1], files)
    yield Task("Which city holds the largest total stock, in depots.db?", CITIES[totals.index(max(totals))], files)
    remaining_count = sum(qty >= 100 for _, _, qty in stock)
    count_command = "sqlite3 depots.db 'SELECT count(*) FROM stock'"
    yield Task(
        "Delete the stock rows with a quantity under 100 from depots.db.", remaining_count, files, check=count_command
    )


def generate_log_tasks(random_generator):
    requests = [
        (
            f"client{random_generator.choices(range(9), range(1, 10))[0]}",
            random_generator.choice((200, 200, 200, 404, 503)),
            random_generator.randrange(9000),
        )
        for _ in range(800)
    ]
    access = {
        "access.log": "".join(
            f"{client_name} GET /page/{n % 37} {status} {ms}ms\n"
            for n, (client_name, status, ms) in enumerate(requests)
        )
    }
    events = {
        "events.jsonl": "".join(json.dumps({"user": w, "failed": s != 200, "ms": ms}) + "\n" for w, s, ms in requests)
    }
    yield Task(
        "How many requests in access.log got status 503?", sum(status == 503 for _, status, _ in requests), access
    )
    yield Task(
        "Which client made the most requests, in access.log?",
        Counter(h[0] for h in requests).most_common(1)[0][0],
        access,
    )
    yield Task("What is the longest time in events.jsonl, in milliseconds?", max(ms for *_, ms in requests), events)
    yield Task("How many events in events.jsonl failed?", sum(status != 200 for _, status, _ in requests), events)


def generate_repair_tasks(random_generator):
    numbers = [random_generator.randrange(100, 999) for _ in range(8)]
    for script, expected in (
        (f"values = {numbers}\nprint(sum(valeus))\n", sum(numbers)),
        (f"values = {numbers}\nprint(math.gcd(*values) + max(values))\n", math.gcd(*numbers) + max(numbers)),
        (f"values = {numbers}\nprint('smallest ' + min(values))\n", min(numbers)),
        (f"values = {numbers}\nprint(values[len(values)])  # the last value\n", numbers[-1]),
    ):
        yield Task(
            "report.py crashes. Fix the file so that it runs.",
            expected,
            {"report.py": script},
            check="python3 report.py",
        )


def generate_skill_tasks(random_generator):
    def build_skill(description, steps, **files):
        return description, {"SKILL.md": f"---\nname: house\ndescription: {description}\n---\n{steps}\n", **files}

    code, rate, size = (
        random_generator.randrange(10**5, 10**6),
        random_generator.randrange(11, 49),
        random_generator.randrange(200, 900),
    )
    yield Task(
        "What is our customs code?", code, skill=build_skill("Gives our customs code.", f"The customs code is {code}.")
    )
    steps = "Run `sh /opt/workshed/skills/house/run.sh` and report what it prints."
    yield Task(
        "Get me a new ticket number.",
        code + 7,
        skill=build_skill("Issues ticket numbers.", steps, **{"run.sh": f"expr {code} + 7"}),
    )
    steps = "Run `sh /opt/workshed/skills/house/run.sh WEIGHT`, with the weight in kg. It prints the price."
    script = {"run.sh": f'expr "$1" \\* {rate}'}
    yield Task(
        f"What does it cost to ship {size} kg?", size * rate, skill=build_skill("Prices shipments.", steps, **script)
    )
    steps = f"Every memo is saved as memo.txt and ends with the line REF{code}."
    prompt = "Write a one-line memo saying that the depot closes early, in our house style."
    yield Task(prompt, f"REF{code}", check="cat memo.txt", skill=build_skill("Our house style for memos.", steps))


def generate_api_tasks(random_generator):
    orders = [
        {"id": n, "part": random_generator.choice(PARTS), "total": random_generator.randrange(10, 900)}
        for n in range(120)
    ]
    balance = random_generator.randrange(10**4, 10**5)
    api = {"/account": {"owner": "depot", "balance": balance}, "/orders": orders}
    auth_hint = "It takes $TOKEN as a bearer token."
    yield Task(f"What is the balance at https://{API_HOST}/account? {auth_hint}", balance, api=api)
    check = "jq length orders.json"
    yield Task(
        f"Save what https://{API_HOST}/orders returns as orders.json. {auth_hint}", len(orders), api=api, check=check
    )
    yield Task(
        f"How many of the orders at https://{API_HOST}/orders are for hinges? {auth_hint}",
        sum(o["part"] == "hinge" for o in orders),
        api=api,
    )
    yield Task(
        f"What do the totals of all orders at https://{API_HOST}/orders add up to? {auth_hint}",
        sum(o["total"] for o in orders),
        api=api,
    )


# A key is also its generator's random seed.
GENERATORS = {
    "tables": generate_table_tasks,
    "databases": generate_database_tasks,
    "logs": generate_log_tasks,
    "repairs": generate_repair_tasks,
    "skills": generate_skill_tasks,
    "apis": generate_api_tasks,
}


def generate_tasks(generators):
    """Return the tasks by name, such as "tables 1"."""
    return {
        f"{category} {number}": task
        for category, generate in generators.items()
        for number, task in enumerate(generate(random.Random(category)), 1)
    }
