"""A deployment under test, run with the commands that an operator types."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import fedunlearn
from fedunlearn.storage import status
from fedunlearn.storage.folder import RunFolder, is_run
from fedunlearn.system.processes import free_port
from tests.deployment.network import machines

PATIENCE = 240


@contextmanager
def running(root):
    with machines() as network:
        cluster = Cluster(root, network)
        try:
            yield cluster
        finally:
            for machine, process in list(cluster.processes.items()):
                if process.poll() is None:
                    cluster.kill(machine)


class Cluster:
    def __init__(self, root, network):
        self.root, self.network, self.folder = root, network, root / "federation"
        self.port, self.service_port = free_port(), free_port()
        self.url = f"https://{network.server_address}:{self.service_port}"
        self.bundles, self.processes, self._homes = {}, {}, {}

    def init(self, sites, *options, **settings):
        flags = [f"--set={key.replace('__', '.').replace('_', '-')}={value}" for key, value in settings.items()]
        place = ["--host", self.network.server_address, "--listen", self.network.server_address]
        ports = ["--port", self.port, "--service-port", self.service_port]
        self._hand_out("init", "--out", self.folder, *place, *ports, *(f"--site={s}" for s in sites), *flags, *options)

    def add(self, site, *options):
        self._hand_out("add", self.folder, f"--site={site}", *options)

    def home(self, machine):
        """Its disk: its home, its temporary folder and its working folder."""
        if machine not in self._homes:
            self._homes[machine] = self.root / f"machine{len(self._homes)}"
            self._homes[machine].mkdir()
        return self._homes[machine]

    def start_server(self):
        self.start("server", "fedunlearn", "deploy", "server", self.folder)

    def start_site(self, site, *options):
        (data,) = (file for file in (self.root / "data").iterdir() if file.stem == site)
        self.start(site, "fedunlearn", "deploy", "site", self.bundles[site], "--data", data, *options)

    def start(self, machine, *command):
        home = self.home(machine)
        with (home / "log").open("ab") as log:
            self.processes[machine] = subprocess.Popen(
                [*self.network.command(machine), *map(str, command)],
                cwd=home,
                env=os.environ | {"HOME": str(home), "TMPDIR": str(home), "OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
            )

    def pids(self, machine, program=""):
        """Of what was started there and of its descendants; or of those among them that are `program`."""
        found, parents = [], [self.processes[machine].pid]
        while parents:
            with suppress(OSError):
                process = Path("/proc", str(parents.pop()))
                parents += [int(pid) for file in process.glob("task/*/children") for pid in file.read_text().split()]
                found += [int(process.name)] if program in (process / "cmdline").read_text() else []
        return found

    def kill(self, machine, program=""):
        """`kill -9`, of everything on the machine or of one program."""
        pids = self.pids(machine, program)
        assert pids
        for ending in (signal.SIGSTOP, signal.SIGKILL):  # so that none has time to act on another's death
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, ending)
        if not program:
            self.processes.pop(machine).wait()

    def stop(self, *names):
        for machine in names:
            self.processes[machine].terminate()
        assert [self.processes.pop(machine).wait(PATIENCE) for machine in names] == [0] * len(names)

    def command(self, *arguments, machine="operator", token=None, code=0):
        """Run `fedunlearn` to its end, and return its JSON or its error."""
        secrets = {"FEDUNLEARN_CA": str(self.folder / "ca.crt"), "FEDUNLEARN_TOKEN": token or self.token}
        command = [*self.network.command(machine), "fedunlearn", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=self.root, env=os.environ | secrets, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr + self.logs()
        return done.stderr if code else json.loads(done.stdout) if "--json" in command else done.stdout.strip()

    def service(self, use, machine="operator", token=None):
        """What `use` makes of a `fedunlearn.Client` on that machine."""
        return self.network.call(
            machine, lambda: use(fedunlearn.Client(self.url, token or self.token, self.folder / "ca.crt"))
        )

    @property
    def token(self):
        file = self.folder / "run" / "operator-token"
        return file.read_text() if file.exists() else ""

    def status(self):
        return status.read(RunFolder(self.folder / "run"))

    def rounds(self):
        return self.status().rounds if is_run(self.folder / "run") else 0

    def events(self, machine, event):
        lines = (self.home(machine) / "log").read_text().splitlines(keepends=True)
        entries = (json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n"))
        return [entry for entry in entries if entry.get("event") == event]

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            ended = [machine for machine, process in self.processes.items() if process.poll() is not None]
            assert time.monotonic() < deadline and not ended, f"ended: {ended}\n{self.logs()}"
            time.sleep(0.1)
        return result

    def logs(self):
        files = {machine: home / "log" for machine, home in self._homes.items()}
        return "".join(f"\n== {name}\n{file.read_text()[-3000:]}" for name, file in files.items() if file.exists())

    def _hand_out(self, *arguments):
        bundles = self.command("deploy", *arguments, "--json", machine="server")["bundles"]
        for site, path in bundles.items():
            self.bundles[site] = Path(path).rename(self.home(site) / f"bundle{time.monotonic_ns()}")
