//! Builds every HTTP client that trainctl uses, so that they share one TLS setup and one user agent.

use std::time::Duration;

use reqwest::blocking::{Client, ClientBuilder};

/// Returns a blocking client that trusts the system's CA certificates. `adjust` adds the caller's own settings.
pub fn client(timeout: Duration, adjust: fn(ClientBuilder) -> ClientBuilder) -> reqwest::Result<Client> {
    #[expect(deprecated, reason = "it lacks only post-quantum key exchange, and is far smaller than aws-lc")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder =
        || adjust(Client::builder().user_agent(concat!("trainctl/", env!("CARGO_PKG_VERSION"))).timeout(timeout));
    // reqwest refuses to build a client from the system's CA certificates if there are none, and has no setting that
    // allows it. Such a machine must still reach plain-HTTP endpoints, so it gets a client that trusts no certificate.
    builder().build().or_else(|_| builder().tls_certs_only([]).build())
}
