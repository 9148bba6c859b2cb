//! Tells a missing object, wrong settings and an outage apart.

use std::io::{self, ErrorKind};

const KEY: &str =
    "the store does not take the key: check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile";
const TOKEN: &str = "the store's temporary key has expired or is wrong: use one that renews itself";
const REGION: &str = "the bucket is in another region: set AWS_REGION to its own";
const POLICY: &str = "the key may not do this: give it the policy in docs/storage.md";

/// The library keeps S3's error code only in its message. A redirect, which S3 sends for another region, has none.
const REFUSALS: [(&str, &str); 12] = [
    ("<Code>InvalidAccessKeyId<", KEY),
    ("<Code>SignatureDoesNotMatch<", KEY),
    ("<Code>ExpiredToken<", TOKEN),
    ("<Code>InvalidToken", TOKEN),
    ("<Code>AuthorizationHeaderMalformed<", REGION),
    ("<Code>IllegalLocationConstraintException<", REGION),
    ("<Code>InvalidRegion", REGION),
    ("redirect without LOCATION", REGION),
    ("<Code>AccessDenied<", POLICY),
    ("<Code>NoSuchBucket<", "the bucket does not exist: make it, or correct --store"),
    ("<Code>InvalidBucketName<", "the bucket's name is malformed: correct --store"),
    ("<Code>RequestTimeTooSkewed<", "this host's clock is wrong: set it"),
];

pub(super) fn failure(error: object_store::Error) -> io::Error {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    let message = error.to_string();
    let refusal = |remedy| io::Error::new(ErrorKind::ConnectionRefused, format!("{remedy} ({message})"));
    if let Some((_, remedy)) = REFUSALS.iter().find(|(sign, _)| message.contains(sign)) {
        return refusal(remedy);
    }
    let kind = match error {
        _ if aenv_tls::is_rejection(&error) => {
            return refusal(
                &"TLS with the store failed: name its authority in AWS_CA_BUNDLE, or correct its URL",
            );
        }
        // An object that ends before the range has been cut short.
        _ if message.contains("<Code>InvalidRange<") => ErrorKind::InvalidData,
        NotFound { .. } => ErrorKind::NotFound,
        PermissionDenied { .. } | Unauthenticated { .. } => ErrorKind::ConnectionRefused,
        _ => ErrorKind::NotConnected,
    };
    io::Error::new(kind, message)
}
