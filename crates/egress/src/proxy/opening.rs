//! Tells a connection's protocol, and the name that it asks for, from its first bytes.

use aenv_types::is_domain;
use hyper::http::uri::Authority;
use rustls::server::Acceptor;

const TLS_HANDSHAKE: u8 = 22;
/// A longer opening is taken for what it is so far.
const MAX_LENGTH: usize = 32 << 10;

#[derive(Debug, PartialEq)]
pub enum Opening {
    /// A hello that cannot be read has no name.
    Tls {
        server_name: Option<String>,
    },
    /// The host is there if it came with the first bytes. Each request is judged by itself.
    Http {
        host: Option<String>,
    },
    Ssh,
    Other,
}

impl Opening {
    /// Returns `None` if it needs more bytes.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let may_wait = bytes.len() < MAX_LENGTH;
        if bytes.first() == Some(&TLS_HANDSHAKE) {
            let (mut acceptor, mut rest) = (Acceptor::default(), bytes);
            let hello = loop {
                match acceptor.read_tls(&mut rest).map(|length| (length, acceptor.accept())) {
                    Ok((0, Ok(None))) if may_wait => return None,
                    Ok((1.., Ok(None))) => {}
                    Ok((_, Ok(hello))) => break hello,
                    _ => break None,
                }
            };
            return Some(Self::Tls {
                server_name: hello.and_then(|it| name_of(it.client_hello().server_name()?)),
            });
        }
        if bytes.starts_with(b"SSH-2.0-") {
            return Some(Self::Ssh);
        }
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        let is_partial = request.parse(bytes).is_ok_and(|status| status.is_partial());
        // Whatever a web server could take for a request counts as one, even if the parser has stopped before its end.
        let line = bytes.trim_ascii_start().split(|byte| *byte == b'\n').next().unwrap_or_default();
        let has_version =
            line.windows(6).any(|text| text.eq_ignore_ascii_case(b" HTTP/") || text == b"\tHTTP/");
        match (has_version, is_partial) {
            (false, true) if may_wait => None,
            (false, false) => Some(Self::Other),
            _ => {
                let host = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("host"));
                Some(Self::Http {
                    host: host.and_then(|host| name_of(Authority::try_from(host.value).ok()?.host())),
                })
            }
        }
    }
}

/// The form in which rules have a name. An address is no name.
pub(super) fn name_of(host: &str) -> Option<String> {
    Some(host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase()).filter(|name| is_domain(name))
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    fn hello(name: &'static str) -> Vec<u8> {
        let builder = ClientConfig::builder_with_provider(aenv_tls::provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let config = builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
        let mut bytes = Vec::new();
        ClientConnection::new(config.into(), name.try_into().unwrap())
            .unwrap()
            .write_tls(&mut bytes)
            .unwrap();
        bytes
    }

    #[test]
    fn no_way_of_cutting_an_opening_makes_it_pass_for_another_protocol() {
        let name = || Some("a.test".to_owned());
        for (bytes, expected) in [
            (&hello("A.test")[..], Opening::Tls { server_name: name() }),
            (&hello("192.0.2.1"), Opening::Tls { server_name: None }),
            (b"\r\nget / HTTP/1.1\r\nhOst: A.test.:80\r\n\r\n", Opening::Http { host: name() }),
            (b"GET / HTTP/1.1\r\nbad header\r\n\r\n", Opening::Http { host: None }),
            (b"PRI * HTTP/2.0\r\n\r\nSM", Opening::Http { host: None }),
            (b"SSH-2.0-OpenSSH\r\n", Opening::Ssh),
            (b"get key\r\n", Opening::Other),
            (b"\0\0\0\x08", Opening::Other),
        ] {
            let first = (1..=bytes.len()).find_map(|length| Opening::of(&bytes[..length])).unwrap();
            assert_eq!(std::mem::discriminant(&first), std::mem::discriminant(&expected));
            assert_eq!(Opening::of(bytes), Some(expected));
        }
    }
}
