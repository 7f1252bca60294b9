"""A first visit, in Chromium. With WENXIN_SCREENSHOTS set to a folder, each page is saved there."""

import os
import re
import shutil
import signal
from io import BytesIO
from pathlib import Path

import openpyxl
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

import wenxin_appzoo as wenxin
from tests.experts import VL, write_experts
from tests.language import FACTS, write_rows
from tests.pictures import question, shape
from tests.servers import started
from tests.support import read, reviews, write
from tests.zoo import fit, write_lines, write_zoo_encoder

pytestmark = [pytest.mark.slow, pytest.mark.long]

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, only_loopback])


@pytest.fixture
def ui(here, encoder, decoder):
    shutil.copytree(encoder, "workspace/models/encoder")
    shutil.copytree(decoder, "workspace/models/decoder")
    with started("webui", fork=False) as ui:
        yield ui


@pytest.fixture
def visit(browser, ui):
    surprises, contexts = [], []

    def note(request):
        if not request.url.startswith((ui.url, "data:", "blob:")) or request.url.endswith("/x"):
            surprises.append(request.url)

    def visit(locale):
        contexts.append(browser.new_context(locale=locale, viewport={"width": 1360, "height": 900}))
        page = contexts[-1].new_page()
        page.set_default_timeout(120_000)
        page.on("request", note)
        page.goto(ui.url)
        expect(page.locator(".cm-content")).to_contain_text("bert-base-chinese")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert surprises == []


def look(page, name):
    if folder := os.environ.get("WENXIN_SCREENSHOTS"):
        page.wait_for_timeout(1000)
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def field(page, label):
    return page.get_by_label(re.compile(f"^\\s*{re.escape(label)}")).filter(visible=True).first


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def choose(page, label, option):
    field(page, label).click()
    page.get_by_role("option", name=option).click()


def upload(page, button, path):
    with page.expect_file_chooser() as chooser:
        press(page, button)
    chooser.value.set_files(path)


def shows(page, label, pattern):
    expect(field(page, label)).to_have_value(re.compile(pattern))


def test_from_an_uploaded_file_to_a_prediction(visit, ui):
    rows = [(text, MARKUP if label == "bad" else label) for text, label in reviews(60)]
    write("评论.csv", "".join(f"{a},{b}\n" for a, b in [("text", "label"), *rows]))
    page = visit("en-GB")
    look(page, "first")
    choose(page, "2. Model", "models/encoder")
    upload(page, "Upload training data", "评论.csv")
    shows(page, "3. Training data", "^data/评论.csv$")
    shows(page, "Dev data", "^none$")
    field(page, "epoch").fill("many")
    press(page, "Check the data")
    shows(page, "What the model will see", "epoch: expected a whole number")
    field(page, "epoch").fill("400")
    field(page, "learning_rate").fill("3e-3")
    press(page, "Check the data")
    shows(page, "What the model will see", "60 rows")
    shows(page, "Command", "^wenxin train configs/run-1.train.json$")
    expect(page.locator(".cm-content")).to_contain_text('"epoch": 400')
    look(page, "train")

    press(page, "Start training")
    shows(page, "Status", "Running.*step")
    press(page, "Stop")
    shows(page, "Status", "Stopped")
    press(page, "Resume")
    shows(page, "Status", "Running")
    page.close()
    page = visit("en-GB")
    press(page, "Runs", "tab")
    shows(page, "Status", "Finished.*step 1600")
    expect(page.locator(".chart polyline")).to_have_count(1)
    expect(page.locator(".log pre")).to_contain_text("step 1600/1600")
    choose(page, "Data to score", "data/评论.csv")
    press(page, "Evaluate")
    shows(page, "Scores", '"acc": 1.0')
    press(page, "Export")
    shows(page, "Exported to", "\nexports/run-1$")
    look(page, "runs")
    with page.expect_popup() as report:
        page.get_by_text("Open the report").click()
    expect(report.value.locator("h1")).to_contain_text("runs/run-1")

    press(page, "Try this model")
    for text, label in (("天好地", "good"), ("山差水", MARKUP)):
        field(page, "Text").fill(text)
        press(page, "Classify")
        expect(page.locator("#classes h2")).to_have_text(label)
        assert wenxin.load("workspace/exports/run-1").predict(text)[0]["label"] == label
    upload(page, "Upload a file", write("新.csv", "编号,text\n007,天好地\n"))
    shows(page, "File to predict", "^data/新.csv$")
    press(page, "Predict")
    with page.expect_download() as download:
        page.get_by_text("Download 新_predicted.xlsx").click()
    sheet = openpyxl.load_workbook(BytesIO(download.value.path().read_bytes())).active
    assert [row[:3] for row in sheet.values] == [
        ("编号", "text", "prediction"),
        ("007", "天好地", "good"),
    ]
    look(page, "classify")
    assert ui.request("GET", "/en/", headers={"Host": "other.test"}).status_code == 403


def test_from_an_uploaded_config_to_a_chat_in_chinese(visit, ui):
    facts = {**FACTS, "tag": "<img src=x>  *a*"}
    write_rows("facts.jsonl", [{"instruction": a, "output": b} for a, b in facts.items()])
    config = {
        "dataset_reader": {"train_reader": {"config": {"batch_size": 4, "epoch": 150}}},
        "model": {"type": "Sft", "lora": {"rank": 16}, "optimization": {"learning_rate": 0.01}},
        "inference": {"generation": {"top_k": 3}},
    }
    page = visit("zh-CN")
    page.get_by_text("偏好对齐（DPO）").click()
    expect(page.locator(".cm-content")).to_contain_text("dpo_train.jsonl")
    upload(page, "上传配置文件", write("bad.json", {**config, "imports": ["os"]}))
    expect(page.get_by_text("'imports' cannot be used here")).to_be_visible()
    upload(page, "上传配置文件", write("good.json", config))
    shows(page, "epoch", "^150$")
    choose(page, "2. 模型", "models/decoder")
    press(page, "开始训练")
    shows(page, "状态", "失败.*data_path")

    press(page, "训练", "tab")
    upload(page, "上传训练数据", "facts.jsonl")
    shows(page, "3. 训练数据", "facts")
    page.get_by_text("LoRA 设置").click()
    shows(page, "rank", "^16$")
    look(page, "train_zh")
    for name, epochs in (("短", "20"), ("长", "150")):
        press(page, "训练", "tab")
        field(page, "4. 实验名称").fill(name)
        field(page, "epoch").fill(epochs)
        press(page, "开始训练")
        shows(page, "实验", name)
        shows(page, "状态", f"已完成.*step {2 * int(epochs)},")
    assert read("workspace/configs/长.train.json")["inference"] == config["inference"]

    press(page, "对比", "tab")
    expect(page.get_by_text("dataset_reader.train_reader.config.epoch").last).to_be_visible()
    expect(page.locator(".chart polyline").filter(visible=True)).to_have_count(2)
    look(page, "compare_zh")
    press(page, "试用", "tab")
    choose(page, "要试用的模型", "runs/长")
    for thing in ("雪", "tag"):
        press(page, "加载")
        expect(page.locator("#chat .message")).to_have_count(0)
        shows(page, "服务", "wenxin serve")
        field(page, "消息").fill(thing)
        field(page, "消息").press("Enter")
        expect(page.get_by_test_id("bot")).to_have_text(facts[thing])
    assert facts["tag"] in page.get_by_test_id("bot").inner_text()  # With both of its spaces.
    look(page, "chat_zh")
    [server] = [c for c in psutil.Process(ui.process.pid).children() if "serve" in c.cmdline()]
    ui.process.send_signal(signal.SIGHUP)
    assert ui.process.wait(60) == 0 and not server.is_running()


def test_a_sample_of_words_trains_as_it_is_and_spans_are_shown(visit):
    tiny, text = write_zoo_encoder(Path("tiny")), "李明生于苏州"
    tags = write("tags.tsv", [(" ".join(text), "B-PER I-PER O O B-LOC I-LOC")])
    triple = {"predicate": "出生地", "subject": "李明", "object": "苏州"}
    triples = write_lines("triples.jsonl", [{"text": text, "spo_list": [triple]}])
    for kind, data in (("Tagging", tags), ("Extraction", triples)):
        fit(kind, tiny, data, epoch=60, run=f"workspace/runs/{kind}")
    page = visit("en-GB")
    page.get_by_text("Match: bag of words").click()
    expect(page.locator(".cm-content")).to_contain_text("BagOfWordsRanking")
    expect(page.get_by_text("2. Model")).to_be_hidden()
    press(page, "Start training")
    shows(page, "Status", "Finished")

    press(page, "Try", "tab")
    for kind, found in (("Tagging", "LOC: 苏州  [4, 6)"), ("Extraction", "李明 → 出生地 → 苏州")):
        choose(page, "Model to try", f"runs/{kind}")
        press(page, "Load")
        shows(page, "Server", f"runs/{kind}")
        field(page, "Text").fill(text)
        press(page, "Find")
        shows(page, "Found in the text", re.escape(found))
        look(page, kind)


def test_a_chat_about_an_uploaded_picture(visit):
    model = write_experts(Path("workspace/models/seer"), VL, tie_word_embeddings=False)
    shape("red").save("red.png")
    page = visit("en-GB")
    press(page, "Try", "tab")
    choose(page, "Model to try", "models/seer")
    press(page, "Load")
    page.get_by_label("number input for max_new_tokens").fill("12")

    def send(path):
        page.locator("#images input[type=file]").set_input_files(path)
        expect(page.locator("#images .file-preview")).to_be_visible()
        field(page, "Message").fill("Colour?")
        field(page, "Message").press("Enter")

    send("red.png")
    expected = wenxin.load(model).generate([question("red.png")], max_new_tokens=12)
    expect(page.get_by_test_id("bot")).to_have_text(expected)
    expect(page.get_by_test_id("user").locator("img")).to_have_js_property(
        "naturalWidth", shape("red").width
    )
    look(page, "pictures")
    send(write("text.png", "no picture"))
    expect(page.get_by_text("text.png is damaged")).to_be_visible()
