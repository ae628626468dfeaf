//! Who is answered. The page acts with the operator's identity, and any local user or open web page can reach loopback.
//!
//! The secret is in the path. A cookie would also go to every other port of this host.

use ubdiag_coordinator::http::{Request, header_of};
use ubdiag_protocol::trust::digest;

/// What follows the secret in the path, if the request is welcome.
pub fn admit<'a>(request: &'a Request, secret: &str) -> Option<&'a str> {
    let path = request.uri.path().strip_prefix('/')?;
    let (given, rest) = path.split_once('/').unwrap_or((path, ""));
    let host = header_of(request, "host");
    // Any port, since a tunnel may have its own. Another name is that of a site which resolves to loopback.
    let name = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    let is_loopback = ["127.0.0.1", "localhost", "[::1]"].contains(&name);
    let is_own_origin = ["", &format!("http://{host}")].contains(&header_of(request, "origin"));
    // A link from elsewhere may open the page, which holds no data.
    let is_own_page = ["", "none", "same-origin"].contains(&header_of(request, "sec-fetch-site"))
        || rest.is_empty() && header_of(request, "sec-fetch-dest") == "document";
    // Digests are compared, so that the time which that takes says nothing of the secret.
    let knows_secret = digest(given.as_bytes()) == digest(secret.as_bytes());
    (knows_secret && is_loopback && is_own_origin && is_own_page).then_some(rest)
}
