"""A real SuperLink and real SuperNodes on loopback, with TLS and authentication."""

import ssl
import stat
from pathlib import Path

import httpx
import pytest
import yaml
from files import digit_images, write_images, write_site_table
from flwr.app import Message, RecordDict
from helpers import WITH_ODD_PARTS, command, invoke, pairs, result_in, wait_until

from fedcond.errors import InputError
from fedcond_app.client.engine import AtSite
from fedcond_app.client.host import Host
from fedcond_app.client.site_config import Site
from fedcond_app.config.settings import Settings
from fedcond_app.deploy.kit import ServerConfig, write_kit
from fedcond_app.launch.offline import flower_environment
from fedcond_app.launch.processes import Processes, free_ports
from fedcond_app.storage.run_folder import RunFolder
from fedcond_app.transport.messages import REWIND, ClientMessage, RoundContext, allow_messages


def model_hashes(result):
    return result["model_sha256"], [(c["model_sha256"], c["accuracy"]) for c in result["clients"]]


@pytest.mark.flower
def test_two_sites_match_the_simulation_a_stranger_is_refused_and_a_newcomer_is_served(
    train, tmp_path
):
    port, link_port, *node_ports = free_ports(5)
    names, kit = ("north", "south", "west"), tmp_path / "kit"
    server = ServerConfig(listen="127.0.0.1", port=port, link_port=link_port)
    write_kit(kit, names, "127.0.0.1", server, node_ports=node_ports)
    for seed, name in enumerate(names):
        write_site_table(kit / "sites" / name / "data" / "rows.csv", seed)
    for seed, name in enumerate(names[:2]):
        write_site_table(tmp_path / "together" / f"{name}.csv", seed)
    withheld = (kit / "server/keys/west.pub").rename(tmp_path / "west.pub")
    settings = ["method=ditto", "statistic=sketch", "rounds=2", "eval-every=2", "timeout=400"]
    run = ["deploy", "run", kit / "server", *settings, "--out", "deployed"]

    with Processes(flower_environment(tmp_path / "flwr"), tmp_path) as processes:
        processes.start([kit / "server" / "start.sh"], tmp_path / "server.log")
        wait_until(lambda: "Sites can connect" in (tmp_path / "server.log").read_text())
        for name in names[:2]:
            processes.start([kit / "sites" / name / "start.sh"], tmp_path / f"{name}.log")
        command("deploy", "site", kit / "sites" / "west", status=1)
        assert "Failed to activate" in (kit / "sites/west/supernode.log").read_text()

        trusting = ssl.create_default_context(cafile=kit / "server" / "ca.crt")
        with httpx.Client(verify=trusting, trust_env=False) as stranger:
            for path in ("control/list-runs", "fleet/..%2Fcontrol%2Flist-runs"):
                assert stranger.post(f"https://127.0.0.1:{port}/v1/{path}").status_code == 404

        command(*run)
        simulated = train(
            dataset=tmp_path / "together",
            **dict(pair.split("=") for pair in settings),
            samples_per_client=0,
            lr=0.01,
        )
        assert model_hashes(result_in("deployed")) == model_hashes(simulated)

        trees = ["label-column=age", "methods=stacking,median", "trees=5"]
        command("ensemble", *trees, "--server", kit / "server", "--out", "trees")
        invoke("ensemble", *trees, "dataset=together/", "--out", "simulated-trees")
        assert result_in("trees")["model_sha256"] == result_in("simulated-trees")["model_sha256"]

        withheld.rename(kit / "server/keys/west.pub")
        processes.start([kit / "sites" / "west" / "start.sh"], tmp_path / "west.log")
        command(*run, "--resume")

    joined = result_in("deployed")
    assert joined["model_sha256"] == simulated["model_sha256"]
    assert [(c["client"], c["seen"]) for c in joined["clients"]][1:] == [
        ("south", True),
        ("west", False),
    ]
    assert not list(Path("deployed").rglob("statistic*"))
    rows = tmp_path / "together" / "south.csv"
    (first_run,) = {card.parent for card in (kit / "sites/south/state").glob("*/models")}
    invoke("predict", first_run, rows, "--out", "at-site.csv")
    invoke(
        "predict", simulated["config"]["out"], rows, "--client", "south", "--out", "simulated.csv"
    )
    assert Path("at-site.csv").read_text() == Path("simulated.csv").read_text()
    invoke("predict", kit / "sites/west/state", rows, "--out", "newcomer.csv")
    with pytest.raises(InputError, match="stays at that site"):
        invoke("predict", "deployed", rows, "--client", "south", "--out", "no.csv")


@pytest.mark.flower
def test_deploy_local_comes_up_trains_and_goes_down(train, tmp_path):
    images, labels = digit_images()
    write_images(tmp_path / "sites" / "only one", images[:60], labels[:60])
    settings = {"rounds": 1, "model": "cnn-small", "mods": "odd_parts:counting_mod"}
    arguments = ["dataset=sites/", *pairs(settings), "--out", "run"]
    command("deploy", "local", *arguments, env=WITH_ODD_PARTS)
    simulated = train(dataset=tmp_path / "sites", **settings, samples_per_client=0, lr=0.01)
    assert result_in("run")["model_sha256"] == simulated["model_sha256"]
    assert result_in("run")["clients"][0]["messages"] == simulated["clients"][0]["messages"] == 3
    assert list(Path("run/sites/only one").glob("*/model.json"))


def test_init_keeps_secrets_private_and_takes_a_sites_own_key():
    invoke("deploy", "key", "--out", "mine")
    arguments = ["--sites", "a", "--public-key", "b=mine/node.pub", "--host", "fl.example.org"]
    invoke("deploy", "init", *arguments, "--out", "kit")
    secrets = {str(key): stat.S_IMODE(key.stat().st_mode) for key in Path().rglob("*.key")}
    assert secrets == dict.fromkeys(
        ["mine/node.key", "kit/server/server.key", "kit/sites/a/node.key"], 0o600
    )
    assert Path("kit/server/keys/b.pub").read_bytes() == Path("mine/node.pub").read_bytes()
    assert 'server = "fl.example.org:9092"' in Path("kit/sites/b/site.toml").read_text()
    services = yaml.safe_load(Path("kit/compose.yaml").read_text())["services"]
    assert services["site-a"]["volumes"] == ["./sites/a:/work"]
    assert services["server"]["ports"] == ["9092:9092"]
    for again in (["init", *arguments, "--out", "kit"], ["key", "--out", "mine"]):
        with pytest.raises(InputError, match=r"not an empty folder|never overwritten"):
            invoke("deploy", *again)


@pytest.mark.parametrize("arguments", [["--sites", "../a"], ["--sites", "a", "--host", "a;b"], []])
def test_init_refuses_names_that_are_not_plain(arguments):
    with pytest.raises(InputError):
        invoke("deploy", "init", *arguments)
    assert not list(Path().iterdir())


@pytest.fixture
def site(tmp_path):
    return Site(
        {"data": str(write_site_table(tmp_path / "ward.csv", 0)), "state": str(tmp_path / "state")}
    )


def test_the_server_cannot_choose_which_files_a_site_reads(site, tmp_path):
    with pytest.raises(InputError, match="dataset=sites"):
        site.settings(Settings(dataset=str(tmp_path)))
    with pytest.raises(InputError, match="own node config"):
        site.settings(Settings(dataset="sites", embedding=str(tmp_path)))
    own = site.settings(Settings(dataset="sites", data_dir="/elsewhere", out="/elsewhere"))
    assert "elsewhere" not in own.model_dump_json()
    with pytest.raises(ValueError, match="token"):
        RoundContext(token="../elsewhere")


def test_a_restarted_site_notices_that_its_data_has_changed(site):
    def restart_and_answer():
        settings = site.settings(Settings(dataset="sites"))
        host = Host(
            AtSite(RecordDict()), settings, site.population(settings), RunFolder(site.state / "1")
        )
        return host.handle(ClientMessage(Message(RecordDict(), 0, REWIND), RoundContext(token="1")))

    allow_messages()
    assert not restart_and_answer().has_error()
    site.data.write_bytes(site.data.read_bytes().replace(b"\n", b"\r\n"))
    assert not restart_and_answer().has_error()
    write_site_table(site.data, 1)
    assert "its data has changed" in restart_and_answer().error.reason
