//! This module defines the passphrases of encrypted volumes, and the space that their header takes.

use secrecy::{ExposeSecret, SecretString};

/// The LUKS header comes before the data. This size is part of the stored format. It is the usual
/// one for LUKS2, and divides evenly among the extents of two or four stripes.
pub const HEADER_BYTES: u64 = 16 << 20;

/// `cryptsetup` takes no longer passphrase at its prompt.
pub const MAX_PASSPHRASE_BYTES: usize = 512;

/// No message repeats the passphrase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadPassphrase {
    #[error("the passphrase is empty; give one")]
    Empty,
    #[error("the passphrase has more than {MAX_PASSPHRASE_BYTES} bytes; give a shorter one")]
    TooLong,
    #[error(
        "the passphrase is not one line of UTF-8 text; make one with `openssl rand -base64 32`"
    )]
    NotOneLine,
}

/// A passphrase is what a person could type at the prompt of `cryptsetup`. It is never printed, and
/// its memory is zeroed when it is dropped.
#[derive(Clone, Debug)]
pub struct Passphrase(SecretString);

impl Passphrase {
    /// Drops the byte order mark and the line ending that editors and `echo` add. Spaces are kept.
    pub fn parse(bytes: &[u8]) -> Result<Self, BadPassphrase> {
        let text = str::from_utf8(bytes).map_err(|_| BadPassphrase::NotOneLine)?;
        match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
            "" => Err(BadPassphrase::Empty),
            line if line.len() > MAX_PASSPHRASE_BYTES => Err(BadPassphrase::TooLong),
            line if line.contains(['\r', '\n', '\0']) => Err(BadPassphrase::NotOneLine),
            line => Ok(Self(line.into())),
        }
    }

    pub fn expose(&self) -> &[u8] {
        self.0.expose_secret().as_bytes()
    }
}

#[derive(Clone, Debug)]
pub struct Passphrases {
    pub current: Passphrase,
    previous: Option<Passphrase>,
}

impl Passphrases {
    pub fn new(current: Passphrase, previous: Option<Passphrase>) -> Self {
        // Retiring the current passphrase would leave a volume that nothing opens.
        let previous = previous.filter(|previous| previous.expose() != current.expose());
        Self { current, previous }
    }

    /// Returns the passphrase that the current one is to replace. It differs from that one.
    pub fn previous(&self) -> Option<&Passphrase> {
        self.previous.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Passphrase {
        Passphrase::parse(text.as_bytes()).unwrap()
    }

    #[test]
    fn a_passphrase_is_the_same_however_its_file_was_saved() {
        for saved in [" Pass word", " Pass word\n", "\u{feff} Pass word\r\n"] {
            assert_eq!(parse(saved).expose(), b" Pass word");
        }
    }

    #[test]
    fn what_could_not_be_typed_is_refused() {
        for (bytes, error) in [
            (&b"\r\n"[..], BadPassphrase::Empty),
            (&[b'x'; 513], BadPassphrase::TooLong),
            (b"two\nlines", BadPassphrase::NotOneLine),
            (b"\xff\xfeu\0t\0f\0", BadPassphrase::NotOneLine),
        ] {
            assert_eq!(Passphrase::parse(bytes).unwrap_err(), error);
        }
    }

    #[test]
    fn a_passphrase_is_never_printed_and_never_replaces_itself() {
        let both = Passphrases::new(parse("hunter2"), Some(parse("hunter2\n")));
        assert!(both.previous().is_none() && !format!("{both:?}").contains("hunter2"));
    }
}
