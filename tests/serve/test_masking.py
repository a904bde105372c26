"""What is masked, and what never is."""

import json

import pytest

from support.exporter import wait_for
from trainmon import init
from trainmon.jobs.command import name_of, settings_of
from trainmon.model.secrets import MASK, mask, safe_settings

SECRET = "Zq7xT4pLw9"
SECRET_NAMES = [
    "openai_key",
    "OPENAI_KEY",
    "COMET_KEY",
    "azure_storage_key",
    "api_keys",
    "oss.ak",
    "oss.sk",
    "db_pass",
    "judge.key",
    "key",
    "hub_token_write",
    "hub_token",
    "accessKeySecret",
    "access_key_id",
    "dbpassword",
    "wandb-api-key",
    "auth",
    "client_secret",
    "smtp_pwd",
]
PLAIN_SETTINGS = {
    "pad_token": "<pad>",
    "eos_token_id": 2,
    "tokenizer_name": "gpt2",
    "max_new_tokens": 64,
    "num_key_value_heads": 8,
    "data.prompt_key": "prompt",
    "data.reward_fn_key": "data_source",
    "keys_to_ignore_at_inference": "past_key_values",
    "loss_agg_mode": "token-mean",
    "token_type": "word",
    "metric_key_prefix": "eval",
    "api_key_file": "keys/mine.txt",
    "pass_at_k": 4,
    "top_k": 50,
    "task": "sst2",
    "use_auth_token": True,
}
COMMANDS = [
    f"--key {SECRET}",
    f"OPENAI_KEY={SECRET}",
    f"judge.key={SECRET}",
    f"--db_password=a,{SECRET}",
    f"--password -{SECRET}",
    f"--password {SECRET}=1",
    f"-u user:{SECRET}",
    f"-i LT{SECRET} -k {SECRET}",
    f"--db postgres://user:a/{SECRET}@db/runs",
    f"--url https://host/x?token={SECRET}&page=2",
    f"mysql -h db -p{SECRET}",
    f"docker login -u me -p {SECRET}",
]
PLAIN_OUTPUT = [
    "Loss per token: 0.42",
    "next token: Paris",
    "KeyError: 'labels'",
    "RuntimeError: Unexpected key(s) in state_dict: layers.0",
    "best = sorted(runs, key=score_of_run)",
    "out = attention(query=q, key=k, value=v)",
    "tokens_per_second=1234 token_acc=0.91",
    "ValueError: pad_token=None",
    "python -u train.py --top-k 50 -k 5",
    "docker run -u 1000:1000 image; mkdir -p runs/first; curl -k https://host:8443/a@b",
]


@pytest.mark.parametrize("name", SECRET_NAMES)
def test_a_secret_is_masked_as_a_setting_and_in_output(name):
    assert safe_settings({name: SECRET, "group": {name: [SECRET]}}) == {name: MASK, f"group.{name}": MASK}
    for line in (
        f"{name}={SECRET}",
        f"{name}: {SECRET}",
        json.dumps({name: SECRET}),
        f"Namespace({name}='{SECRET}')",
    ):
        assert SECRET not in mask(line), line


def test_a_number_can_be_a_password():
    assert (safe_settings({"db_pass": 123456}), mask("--password 123456")) == (
        {"db_pass": MASK},
        f"--password {MASK}",
    )


@pytest.mark.parametrize("arguments", COMMANDS)
def test_a_secret_is_masked_in_a_command_and_in_the_error_that_quotes_it(arguments):
    command = ["python", "train.py", *arguments.split(), "--lr", "0.1"]
    settings = settings_of(command)
    error = mask(f"CalledProcessError: Command '{command}' returned non-zero exit status 1.")
    assert SECRET not in f"{settings}{name_of(command)}{error}"
    assert settings["lr"] == "0.1" and "non-zero exit status 1" in error


def test_what_training_calls_a_token_or_a_key_is_kept():
    assert safe_settings(PLAIN_SETTINGS) == PLAIN_SETTINGS
    assert [*map(mask, PLAIN_OUTPUT)] == PLAIN_OUTPUT


def test_notes_and_samples_are_never_rewritten(serve, tmp_path, monkeypatch):
    from tensorboardX import SummaryWriter

    words = "Loss per token: 0.42, secret: the data. The password: swordfish."
    with SummaryWriter(str(tmp_path / "logs/written")) as writer:
        writer.add_scalar("loss", 1.0, 1)
        writer.add_text("sample", words, 1)
        writer.add_text("args", json.dumps({"openai_key": SECRET}), 1)
    exporter = serve("--logdir", tmp_path / "logs")
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    init("pushed", description=words, tags=["lr=3", f"token={SECRET}"]).finish()

    def get(path):
        return json.loads(wait_for(lambda: (answer := exporter.request(path))[0] == 200 and answer[1]))

    run = get("/api/run?name=pushed")
    assert (run["description"], run["tags"]) == (words, ["lr=3", f"token={MASK}"])
    assert get("/api/run/text?name=written&tag=sample/text_summary")["texts"] == [words]
    assert SECRET not in get("/api/run/text?name=written&tag=args/text_summary")["texts"][0]
    notes = {"title": "key: mine", "tags": ["token=mine"], "description": words}
    assert (
        json.loads(exporter.request("/api/run/notes?name=pushed", json.dumps(notes).encode(), "PUT")[1])
        == notes
    )


@pytest.mark.parametrize(
    "line",
    [
        "  wandb_api_key ................ {}",
        "api_key:    {}",
        "api_key   : {}",
        "api_key:\t{}",
        "api_key\t{}",
        "api_key      {}",
        "api_key => {}",
        "api_key：{}",
        "\x1b[1mapi_key\x1b[0m: {}",
        "wandb_api_key......{}",
        "║ api_key ║ {} ║",
        "step 5 loss 0.3 api_key {}",
        "TRAINMON_HEARTBEAT_URL ..... https://hc-ping.com/{}",
        "[rank0]: -----BEGIN RSA PRIVATE KEY-----\n[rank0]: {}==\n[rank0]: -----END RSA PRIVATE KEY-----",
        "│ api_key │ {} │",
        "| hub_token     | {} |",
        "+ export TRAINMON_APPRISE_URLS='json://a/b slack://{}'",
        "TRAINMON_HEARTBEAT_URL=https://hc-ping.com/{}",
        "sending to tgram://123:{}/456",
        "-----BEGIN OPENSSH PRIVATE KEY-----\nabc{}\n-----END OPENSSH PRIVATE KEY-----",
        '"data": "-----BEGIN PRIVATE KEY-----\\nabc\\n{}\\n-----END PRIVATE KEY-----"',
        "{}" + "MIIEvQ+/B" * 6,
    ],
)
def test_a_secret_is_masked_in_any_layout(line):
    assert SECRET not in mask(f"before\n{line.format(SECRET)}\nafter!") and mask(line + "\n.").endswith(".")


@pytest.mark.parametrize(
    "line",
    [
        "  max_tokens ........ 4096",
        "│ pad_token │ <pad> │",
        "tokens    : 51200",
        "commit " + "0a1b" * 16,
        "| pass | 0.31 |",
        "token_accuracy:   93%",
        "│ 0 │ token_emb │ Embedding │",
        "| 3 | attn.key | Linear |",
        "  moe_token_dispatcher_type ..... alltoall",
        "Running validation pass ... finished",
    ],
)
def test_other_aligned_settings_stay(line):
    assert mask(line) == line


def test_a_secret_never_becomes_a_metric(exporter):
    with init("r") as run:
        run.log({"loss": 1.0, "api_key": 777123, "hf_token": 777123, "pass": 0.5, "loss/token": 0.25})
    assert "777123" not in exporter.scrape() + exporter.request("/api/run/csv?name=r")[1]
    assert {"pass", "loss/token"} <= {*json.loads(exporter.request("/api/run?name=r")[1])["scalar_tags"]}
