"""The held-out set: 24 tasks, four in each category. Do not read them when tuning the agent."""

import gzip
import json
import sqlite3
from collections import Counter

from benchmarks.tasks.catalog import API_HOST, Task, format_csv

SKILL_DIRECTORY = "/opt/workshed/skills/house"


def generate_table_tasks(random_generator):
    teams = ("Design", "Finance", "Legal", "Support")
    weeks = [
        (n // 10 + 1, f"e{n % 10 + 1:02}", teams[n % 10 % 4], random_generator.randrange(12, 46)) for n in range(260)
    ]
    yield Task(
        "total hours logged by the Legal team? it's all in timesheet.tsv",
        sum(hours for _, _, team, hours in weeks if team == "Legal"),
        {"timesheet.tsv": format_csv(("week", "employee", "team", "hours"), weeks, "\t")},
    )

    codes, genres = random_generator.sample(range(1000, 9999), 180), ("crime", "history", "poetry", "travel")
    books = [(f"BK{code}", random_generator.choice(genres), random_generator.randrange(3, 400)) for code in codes]
    books[113] = (*books[113][:2], 437)
    yield Task(
        "I've uploaded library.csv. Tell me the shelfmark of the book that was borrowed most often.",
        books[113][0],
        {"library.csv": format_csv(("shelfmark", "genre", "times_borrowed"), books)},
    )

    nights = [
        (f"2025-{n // 28 + 1:02}-{n % 28 + 1:02}", random_generator.randrange(-140, 190) / 10) for n in range(336)
    ]
    yield Task(
        "Going by weather.csv, on how many days did the minimum temperature drop below zero?",
        sum(low < 0 for _, low in nights),
        {
            "weather.csv": format_csv(
                ("date", "min_temp", "max_temp"), [(d, low, round(low + 7.5, 1)) for d, low in nights]
            )
        },
    )

    people = [(f"member{n}@example.com", ("basic", "family", "student")[n % 3]) for n in range(190)]
    signups = random_generator.choices(people, k=280)
    yield Task(
        "signups.csv has repeated rows. Please make signups_clean.csv without the duplicates, keeping the header.",
        1 + len(set(signups)),
        {"signups.csv": format_csv(("email", "plan"), signups)},
        check="grep -c . signups_clean.csv",
    )


def generate_database_tasks(random_generator):
    def build_database(**tables):
        connection = sqlite3.connect(":memory:")
        for name, (columns, rows) in tables.items():
            connection.execute(f"CREATE TABLE {name} ({columns})")
            connection.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(rows[0]))})", rows)
        connection.commit()
        return connection.serialize()

    pets = [
        (n, random_generator.choice(("cat", "dog", "parrot", "rabbit")), random_generator.randrange(1, 16))
        for n in range(1, 421)
    ]
    visits = [(random_generator.randrange(1, 421), random_generator.randrange(25, 320)) for _ in range(500)]
    clinic = {
        "clinic.sqlite": build_database(
            pets=("id INTEGER PRIMARY KEY, species TEXT, age INTEGER", pets),
            visits=("pet_id INTEGER REFERENCES pets(id), fee INTEGER", visits),
        )
    }
    yield Task(
        "clinic.sqlite is our patient database. How many dogs do we have on file?",
        sum(species == "dog" for _, species, _ in pets),
        clinic,
    )
    yield Task(
        "Work out from clinic.sqlite how much we took in fees for visits by rabbits.",
        sum(fee for pet, fee in visits if pets[pet - 1][1] == "rabbit"),
        clinic,
    )

    players = [f"player{n}" for n in random_generator.sample(range(100, 999), 40)]
    rounds = [
        (random_generator.choice(players), random_generator.randrange(1, 13), random_generator.randrange(50, 950))
        for _ in range(400)
    ]
    points = Counter()
    for player, _, score in rounds:
        points[player] += score
    [(winner, _)] = points.most_common(1)
    # The first rows must not reveal the answer.
    rounds[:80] = sorted(rounds[:80], key=lambda game: game[0] == winner)
    yield Task(
        "Who has the most points once all their games are added up? The scores are in arcade.sqlite3.",
        winner,
        {"arcade.sqlite3": build_database(games=("player TEXT, level INTEGER, points INTEGER", rounds))},
    )

    menu = [
        (f"item {n}", random_generator.choice(("cake", "coffee", "sandwich")), random_generator.randrange(180, 700))
        for n in range(1, 91)
    ]
    yield Task(
        "Put the price of every cake in cafe.db up by 25 cents.",
        sum(price + 25 * (category == "cake") for _, category, price in menu),
        {"cafe.db": build_database(menu=("name TEXT, category TEXT, price_cents INTEGER", menu))},
        check="sqlite3 cafe.db 'SELECT sum(price_cents) FROM menu'",
    )


def generate_log_tasks(random_generator):
    def format_time(n):
        return f"{8 + n // 120:02}:{n // 2 % 60:02}:{n % 2 * 30 + random_generator.randrange(30):02}"

    messages = {"INFO": "job finished", "WARN": "queue is getting long", "ERROR": "could not reach the database"}
    levels = random_generator.choices(list(messages), (6, 2, 1), k=900)
    worker = "".join(f"2025-03-04 {format_time(n)} [{level}] {messages[level]}\n" for n, level in enumerate(levels))
    yield Task("can you count the warnings in worker.log for me", levels.count("WARN"), {"worker.log": worker})

    users = [f"{name}{random_generator.randrange(10, 99)}" for name in ("ops", "dev", "svc", "adm", "ci", "bak") * 3]
    logins = [(random_generator.choice(("Accepted", "Failed")), random_generator.choice(users)) for _ in range(700)]
    for index in random_generator.sample(range(40, 660), 25):
        logins[index] = ("Failed", "guest73")
    logins[300:300] = [("Failed", "guest73")] * 12 + [("Accepted", users[0])] * 30
    auth = "".join(
        f"Mar  4 {format_time(n)} gate sshd[{2000 + n}]: {outcome} password for {user} from 192.0.2.{n % 200 + 1}\n"
        for n, (outcome, user) in enumerate(logins)
    )
    yield Task(
        "Look at auth.log: which user had the most failed logins?",
        Counter(user for outcome, user in logins if outcome == "Failed").most_common(1)[0][0],
        {"auth.log": auth},
    )

    uploads = [
        {"time": format_time(n), "camera": f"cam{n % 6}", "bytes": random_generator.randrange(200, 5000)}
        for n in range(500)
    ]
    yield Task(
        "uploads.ndjson has one record per upload. How many bytes were uploaded in all?",
        sum(upload["bytes"] for upload in uploads),
        {"uploads.ndjson": "".join(json.dumps(upload) + "\n" for upload in uploads)},
    )

    statuses = random_generator.choices(("sent", "deferred", "bounced"), (7, 2, 1), k=1100)
    mail = "".join(
        f"{format_time(n)} to=user{n % 83}@example.org status={status}\n" for n, status in enumerate(statuses)
    )
    yield Task(
        "How many messages bounced according to mail.log.gz?",
        statuses.count("bounced"),
        {"mail.log.gz": gzip.compress(mail.encode(), mtime=0)},
    )


def generate_repair_tasks(random_generator):
    laps = [random_generator.randrange(61, 140) for _ in range(9)]
    yield Task(
        "I get an error when I run laps.py, can you fix it?",
        sum(laps),
        {"laps.py": f"laps = {laps}\ntotal = 0\nfor lap in laps\n    total += lap\nprint(total)\n"},
        check="python3 laps.py",
    )

    width, height = random_generator.randrange(120, 480), random_generator.randrange(120, 480)
    yield Task(
        "area.py stopped working. Please repair it in place.",
        width * height,
        {"area.py": f'room = {{"width": {width}, "height": {height}}}\nprint(room["width"] * room["Height"])\n'},
        check="python3 area.py",
    )

    rent, months = random_generator.randrange(600, 1400), random_generator.randrange(7, 19)
    yield Task(
        "rent.sh should print the total rent but it doesn't. Correct the script.",
        rent * months,
        {"rent.sh": f'#!/bin/bash\nrent = {rent}\nmonths={months}\necho "Total: $((rent * months))"\n'},
        check="bash rent.sh",
    )

    steps = [random_generator.randrange(2000, 14000) for _ in range(30)]
    script = 'total = 0\nfor line in open("steps.txt"):\n    total += line.strip()\nprint("Steps:", total)\n'
    yield Task(
        "Something is wrong with pedometer.py, it ends in a traceback. Get it working.",
        sum(steps),
        {"pedometer.py": script, "steps.txt": "".join(f"{count}\n" for count in steps)},
        check="python3 pedometer.py",
    )


def generate_skill_tasks(random_generator):
    def build_skill(description, steps, files=()):
        return description, {"SKILL.md": f"---\nname: house\ndescription: {description}\n---\n{steps}\n", **dict(files)}

    desks = dict(
        zip(("Reception", "Payroll", "Facilities", "IT"), random_generator.sample(range(2000, 9000), 4), strict=True)
    )
    directory = "# Extensions\n\n" + "".join(f"- {desk}: {number}\n" for desk, number in desks.items())
    yield Task(
        "what extension do I dial for payroll?",
        desks["Payroll"],
        skill=build_skill("The office phone directory.", directory),
    )

    pin = random_generator.randrange(10**5, 10**6)
    yield Task(
        "A visitor needs today's guest wifi PIN.",
        pin * 7 % 10**6,
        skill=build_skill(
            "Looks up the guest wifi PIN.",
            f"The PIN changes daily. To get the current one, run `python3 {SKILL_DIRECTORY}/scripts/pin.py`.",
            {"scripts/pin.py": f"print('PIN:', {pin} * 7 % 10**6)\n"},
        ),
    )

    guests, price_per_guest, hire = (
        random_generator.randrange(40, 160),
        random_generator.randrange(23, 68),
        random_generator.randrange(150, 450),
    )
    yield Task(
        f"Give me a catering quote for a party of {guests}.",
        guests * price_per_guest + hire,
        skill=build_skill(
            "Quotes for catering jobs.",
            f"Never estimate. Use the calculator, which prints the quote in euros:\n\n"
            f"    python3 {SKILL_DIRECTORY}/quote.py <number of guests>",
            {"quote.py": f"import sys\n\nprint(int(sys.argv[1]) * {price_per_guest} + {hire})\n"},
        ),
    )

    form = f"FORM{random_generator.randrange(10**4, 10**5)}"
    yield Task(
        "File a maintenance request: the kitchen tap is leaking.",
        form,
        check="cat request.txt",
        skill=build_skill(
            "How to file a maintenance request.",
            f"Write the request to /mnt/data/request.txt. Its first line must be {form}. The problem goes on the next.",
        ),
    )


def generate_api_tasks(random_generator):
    meter = {
        "site": "greenhouse",
        "unit": "kWh",
        "reading": {"value": random_generator.randrange(10**5, 10**6), "valid": True},
    }
    tickets = [
        {
            "number": 100 + n,
            "state": random_generator.choice(("open", "closed", "closed")),
            "comments": random_generator.randrange(12),
        }
        for n in range(230)
    ]
    flights = [
        {"code": f"WS{n}", "delay_minutes": random_generator.randrange(180)}
        for n in random_generator.sample(range(100, 999), 110)
    ]
    flights[71]["delay_minutes"] = 214
    recipes = [
        {"title": f"Recipe {n}", "serves": random_generator.randrange(1, 9)}
        for n in range(random_generator.randrange(61, 99))
    ]
    api = {"/v1/meter": meter, "/tickets": tickets, "/v2/departures": {"flights": flights}, "/export/recipes": recipes}
    yield Task(
        f"Check https://{API_HOST}/v1/meter and tell me the current reading. My bearer token is in the TOKEN variable.",
        meter["reading"]["value"],
        api=api,
    )
    yield Task(
        f"how many tickets are still open? API: https://{API_HOST}/tickets (bearer auth, use $TOKEN)",
        sum(ticket["state"] == "open" for ticket in tickets),
        api=api,
    )
    yield Task(
        f"Using $TOKEN as the bearer token, find the most delayed flight in https://{API_HOST}/v2/departures for me.",
        flights[71]["code"],
        api=api,
    )
    yield Task(
        f"I need a backup of https://{API_HOST}/export/recipes in backup.json. "
        "Authenticate with the bearer token $TOKEN.",
        len(recipes),
        api=api,
        check="jq length backup.json",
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
