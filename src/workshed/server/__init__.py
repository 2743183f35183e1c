"""The server process: it builds the services from the settings, and serves the API on a socket.

- `main`: locks the data directory, listens, and shuts down in order.
- `bootstrap`: constructs the services, and closes them in reverse order.
- `storage`: opens the database and the blob store, and checks that they belong to the data directory.
- `periodic_tasks`: runs sweeps and heartbeats at intervals.
- `data_transfer`: `workshed move`, which copies a data directory to PostgreSQL and S3.
"""
