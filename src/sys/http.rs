//! Builds every HTTP client that trainctl uses, so that they share one TLS setup and one user agent.

use std::time::Duration;

use reqwest::blocking::{Client, ClientBuilder};
use rustls::{ClientConfig, RootCertStore};

/// Returns a blocking client that trusts the system's CA certificates. `adjust` adds the caller's own settings.
pub fn client(timeout: Duration, adjust: fn(ClientBuilder) -> ClientBuilder) -> reqwest::Result<Client> {
    // reqwest's own setup fails on a machine with no CA certificates, which must still reach plain-HTTP endpoints.
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[expect(deprecated, reason = "it uses ring, which is far smaller than aws-lc but not post-quantum")]
    let tls = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let user_agent = concat!("trainctl/", env!("CARGO_PKG_VERSION"));
    adjust(Client::builder().tls_backend_preconfigured(tls).user_agent(user_agent).timeout(timeout)).build()
}
