"""Containers: persistent directories in which commands run, each with a sandbox that is started on demand.

- `service`: the entry point. It selects, creates or branches a request's container, and returns a lease on it.
- `registry`: the containers that are open in this process, with their eviction, expiry and removal.
- `container`: `Container`, the `ContainerLease` through which a request holds one, and the `ContainerHook` interface.
- `hooks`: what a container has besides files, such as network access, skills and resource limits.
- `files`: the host directories, the workspace, and the files that the API shows.
- `citations`: which files an answer cites.
- `archives`: unpacks archives into a workspace, and streams one as a tar.
- `branches`: whether a history continues in its container, and the snapshot that a branch or a template starts from.
- `working_directory`, `server_files`: check a container's files out of the snapshot store, and save them there.
- `upgrade`: gives a container from an older data format its first snapshot.
- `ownership`: which replica owns a container.
- `cleanup`: deletes the data of removed containers, and quarantines directories that have no database row.
- `workspace_summary`, `blocked_requests`: text for the model about the files, and about blocked connections.
"""
