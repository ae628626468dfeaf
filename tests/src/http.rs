//! An HTTP client that returns every status.

use ureq::http::Request;

#[track_caller]
pub fn try_send(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Result<(u16, Vec<u8>), ureq::Error> {
    let config =
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).timeout_global(Some(3 * crate::PATIENCE));
    let request = headers
        .iter()
        .fold(Request::builder().method(method).uri(url), |request, (name, value)| request.header(*name, *value));
    let mut response = config.build().new_agent().run(request.body(body).unwrap())?;
    Ok((response.status().as_u16(), response.body_mut().with_config().limit(1 << 30).read_to_vec()?))
}

#[track_caller]
pub fn send(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> (u16, String) {
    let (status, body) = try_send(method, url, headers, body).unwrap();
    (status, String::from_utf8_lossy(&body).into_owned())
}

#[track_caller]
pub fn get(url: &str) -> String {
    let (status, body) = send("GET", url, &[], "");
    assert_eq!(status, 200, "{body}");
    body
}
