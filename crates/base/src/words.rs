//! Enums that are spelled the same way in flags, in JSON and in text.

/// Declares such enums. A variant's word is its name in kebab case.
#[macro_export]
macro_rules! words {
    ($($(#[$about:meta])* $name:ident { $($(#[$help:meta])* $word:ident),+ $(,)? })+) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema, strum::Display, strum::IntoStaticStr)]
        #[serde(rename_all = "kebab-case")]
        #[strum(serialize_all = "kebab-case")]
        $(#[$about])*
        pub enum $name { $($(#[$help])* $word),+ }
    )+};
}

/// Serde support for types that are saved as users type them, through `FromStr` and `Display`.
/// The type needs `#[serde(try_from = "String", into = "String")]`.
#[macro_export]
macro_rules! as_text {
    ($($name:ident),+) => {$(
        #[allow(clippy::infallible_try_from, reason = "some types read any text, and others do not")]
        impl TryFrom<String> for $name {
            type Error = <$name as std::str::FromStr>::Err;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> String {
                value.to_string()
            }
        }
    )+};
}

pub use crate::{as_text, words};
