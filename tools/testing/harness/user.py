"""lndctl --user, as lines of a script."""

from .lnd import Lnd, Option, options

NOBODY = "setpriv --reuid 65534 --regid 65534 --clear-groups"


def user(lnd: Lnd, arguments: str, through: str = "", **given: Option) -> str:
    """`through` is a command that runs another."""
    command = f"lndctl --user --if {lnd.interface} --json {arguments} {options(**given)}"
    return lnd.node.inside(f"{through} {command}".strip())


def at_exit(command: str) -> str:
    return f"""undo+="{command};"; trap 'status=$?; set +e; eval "$undo"; exit $status' EXIT"""


def starting(lnd: Lnd, command: str) -> str:
    """Runs a server until the script ends, and waits for its first line."""
    name = lnd.node.name
    return f"""exec {{from_{name}}}< <(exec {command} 2>&1); {name}=$!
        {at_exit(f"kill -KILL ${name} && wait ${name}")}
        read -ru $from_{name}"""


def serving(lnd: Lnd, directory: str, *clients: Lnd, through: str = "", **given: Option) -> str:
    allow = ",".join(client.nid for client in clients)
    return starting(lnd, user(lnd, f"serve {directory}", through, allow=allow, **given))


def stopping(lnd: Lnd, signal: str = "TERM") -> str:
    """Prints what the server has said since, which after TERM ends with its report."""
    return f"kill -{signal} ${lnd.node.name}; cat <&$from_{lnd.node.name}"
