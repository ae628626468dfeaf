//! `make screenshot` writes the README's picture. Given a page's address and views, it shoots those in both themes:
//! `screenshots DIRECTORY ADDRESS VIEW...`, where a view is what follows `#/`.

use std::path::Path;

use ubdiag_tests::browser::Browser;
use ubdiag_tests::demo::Demo;
use ubdiag_tests::{Host, sleep_ms, stage};

fn main() {
    let (arguments, browser) = (Vec::from_iter(std::env::args().skip(1)), Browser::start());
    let [directory, address, views @ ..] = &arguments[..] else { return for_the_readme(&browser) };
    for (number, view) in views.iter().enumerate() {
        for scheme in ["light", "dark"] {
            browser.set_scheme(scheme);
            browser.open(&format!("{address}#/{view}"));
            browser.resize(1280, browser.eval("document.body.scrollHeight").as_u64().unwrap().clamp(500, 1400) as u32);
            browser.settle();
            browser.screenshot(&Path::new(directory).join(format!("{number}-{scheme}.png")));
        }
        browser.errors().iter().for_each(|error| eprintln!("{view}: {error}"));
    }
}

fn for_the_readme(browser: &Browser) {
    let host = Host::local("here");
    let demo = Demo::start(&host);
    let (_server, address) = demo.cluster.ui();
    sleep_ms(20_000);
    browser.resize(1100, 720);
    browser.open(&address);
    browser.screenshot(&stage::repository().join("docs/ui.png"));
}
