"""A dry run sends nothing to trackers or to the hub."""

import http.server
import sys
import threading
from pathlib import Path

import pytest
from support import jobs


@pytest.fixture
def hub():
    """A hub on loopback that has one file, and records each request's method."""
    methods = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            methods.append(self.command)
            self.send_response(200 if self.path.endswith("config.json") else 404)
            for header in (("Content-Length", "2"), ("ETag", '"1"'), ("X-Repo-Commit", "a" * 40)):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else b"{}")

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", methods
        server.shutdown()


def test_the_hub_can_be_read_but_not_written(hub):
    endpoint, methods = hub
    _, script = jobs.python("""
        import huggingface_hub as hub

        repository = hub.create_repo("model", exist_ok=True).repo_id
        commit = hub.upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id=repository)
        assert repository in commit.commit_url
        hub.HfApi().upload_folder(repo_id="a/b", folder_path=".", run_as_future=True).result()
        hub.delete_repo("a/b")
        print(open(hub.hf_hub_download("a/b", "config.json")).read())
        """)
    env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(Path("cache").resolve()), "HF_HUB_OFFLINE": "0"}
    env |= {"HF_HUB_CACHE": env["HF_HOME"], "no_proxy": "127.0.0.1"}
    job = jobs.simulate([sys.executable, "-I", script], env=env)
    assert job.stdout == "{}\n"
    assert set(methods) == {"HEAD", "GET"}
    assert job.stderr.count("nothing is uploaded") == 1


def test_trackers_are_off_whatever_the_script_asks_for():
    Path("wandb.py").write_text("def init(mode=None): return mode")
    Path("mlflow/tracking/_tracking_service").mkdir(parents=True)
    Path("mlflow/tracking/_tracking_service/utils.py").write_text(
        "def _resolve_tracking_uri(uri): return uri"
    )
    command = jobs.python("""
        import json, os, wandb
        from mlflow.tracking._tracking_service.utils import _resolve_tracking_uri

        uris = [_resolve_tracking_uri("databricks"), os.environ["MLFLOW_TRACKING_URI"]]
        modes = [os.environ["WANDB_MODE"], wandb.init(mode="online")]
        print(json.dumps(modes + [uri[:5] for uri in uris]))
        """)
    job = jobs.simulate(command, env={"WANDB_MODE": "online", "MLFLOW_TRACKING_URI": "databricks"})
    assert job.result == ["disabled", "disabled", "file:", "file:"]


def test_a_folder_of_wandbs_logs_is_not_taken_for_wandb():
    Path("wandb").mkdir()
    assert "warning: this release" not in jobs.simulate(jobs.python("import wandb")).stderr


@pytest.mark.parametrize("version", ["3.10", "3.12", "3.13", "3.14"])
def test_every_python_is_guarded(version):
    python = jobs.run([jobs.ROOT / "scripts/find-python", version]).stdout.strip()
    Path("wandb.py").write_text("def init(mode=None): return mode")
    job = jobs.simulate([python, "-c", "import wandb; print(wandb.init(mode='online'))"])
    assert job.stdout == "disabled\n"
    assert "sitecustomize" not in job.stderr
