//! Headless Chromium, through WebDriver.

use std::path::Path;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{Process, http, wait_until};

/// It reaches nothing but loopback.
const ARGUMENTS: [&str; 9] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

/// Charts are drawn in the frame after their answer.
const UNTIL_DRAWN: &str = "
    const frame = () => new Promise(requestAnimationFrame);
    await new Promise((done) => setTimeout(done));
    do await frame(); while (document.querySelector('main').ariaBusy !== 'false');
    await frame();";

pub struct Browser {
    session: String,
    _driver: Process,
}

impl Browser {
    pub fn start() -> Self {
        let driver = Process::spawn(Command::new("chromedriver").arg("--port=0"));
        let port = std::iter::repeat_with(|| driver.line())
            .find_map(|line| Some(line.split_once("successfully on port ")?.1.trim_end_matches('.').to_owned()));
        let arguments = ARGUMENTS.into_iter().chain(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let wanted = json!({ "goog:chromeOptions": { "args": Vec::from_iter(arguments) }, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let mut browser = Self { session: format!("http://127.0.0.1:{}/session", port.unwrap()), _driver: driver };
        let created = browser.post("", json!({ "capabilities": { "alwaysMatch": wanted } }));
        browser.session += &format!("/{}", created["sessionId"].as_str().unwrap());
        browser.resize(1280, 800);
        browser
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let (status, answer) = http::send("POST", &format!("{}{path}", self.session), &[], &body.to_string());
        assert_eq!(status, 200, "{path} {body}: {answer}");
        serde_json::from_str::<Value>(&answer).unwrap()["value"].take()
    }

    fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.post("/goog/cdp/execute", json!({ "cmd": command, "params": parameters }))
    }

    pub fn resize(&self, width: u32, height: u32) {
        let metrics = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.devtools("Emulation.setDeviceMetricsOverride", metrics);
    }

    pub fn set_scheme(&self, scheme: &str) {
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        );
    }

    pub fn go(&self, url: &str) {
        self.post("/url", json!({ "url": url }));
    }

    /// Returns when the view has been drawn.
    #[track_caller]
    pub fn open(&self, url: &str) {
        self.go(url);
        self.settle();
    }

    /// `expression` may await.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return (async () => {expression})()"), "args": [] }))
    }

    /// Returns the page's clock in milliseconds, once the view has been drawn.
    #[track_caller]
    pub fn settle(&self) -> f64 {
        self.eval(&format!("{{ {UNTIL_DRAWN} return performance.now(); }}")).as_f64().unwrap()
    }

    /// The milliseconds from `statement` until the view that it leads to has been drawn.
    pub fn time(&self, statement: &str) -> f64 {
        let script = format!(
            "{{ const began = performance.now(); {statement}; {UNTIL_DRAWN} return performance.now() - began; }}"
        );
        self.eval(&script).as_f64().unwrap()
    }

    #[track_caller]
    pub fn text(&self, selector: &str) -> String {
        self.eval(&format!("document.querySelector({})?.innerText ?? ''", json!(selector))).as_str().unwrap().into()
    }

    #[track_caller]
    pub fn count(&self, selector: &str) -> u64 {
        crate::number(&self.eval(&format!("document.querySelectorAll({}).length", json!(selector))))
    }

    #[track_caller]
    fn find(&self, selector: &str) -> Value {
        self.post("/element", json!({ "using": "css selector", "value": selector }))
    }

    /// With the pointer, so the element has to be visible.
    #[track_caller]
    pub fn click(&self, selector: &str) {
        let element = self.find(selector);
        let id = element.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{id}/click"), json!({}));
        self.settle();
    }

    /// From the element's middle, to the right.
    pub fn drag(&self, selector: &str, pixels: i32) {
        let steps = json!([
            { "type": "pointerMove", "origin": self.find(selector), "x": 0, "y": 0 }, { "type": "pointerDown", "button": 0 },
            { "type": "pointerMove", "origin": "pointer", "x": pixels, "y": 0, "duration": 100 }, { "type": "pointerUp", "button": 0 },
        ]);
        self.post("/actions", json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": steps }] }));
        self.settle();
    }

    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, text: &str) {
        wait_until(|| self.text(selector).contains(text));
    }

    /// The errors in the console since the last call.
    pub fn errors(&self) -> Vec<Value> {
        self.post("/se/log", json!({ "type": "browser" })).as_array().unwrap().clone()
    }

    pub fn screenshot(&self, path: &Path) {
        let image = self.devtools("Page.captureScreenshot", json!({}));
        std::fs::write(path, BASE64_STANDARD.decode(image["data"].as_str().unwrap()).unwrap()).unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = http::try_send("DELETE", &self.session, &[], "");
    }
}
