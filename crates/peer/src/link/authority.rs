//! The certificate authority signs the certificates of the peer link.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
};
use rustls::pki_types::CertificateDer;

use super::{Credentials, LinkError, Peer};

/// A node whose clock is behind must still accept a new certificate.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);

pub struct Authority {
    certificate_pem: String,
    issuer: Issuer<'static, KeyPair>,
    lifetime: Duration,
}

impl Authority {
    /// Returns a new authority's certificate and key, in PEM. The certificate does not expire.
    pub fn generate() -> Result<(String, String), LinkError> {
        let key = KeyPair::generate()?;
        let mut parameters = CertificateParams::default();
        let name = format!("Holdfast {}", uuid::Uuid::new_v4().simple());
        parameters.distinguished_name.push(DnType::CommonName, name);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok((parameters.self_signed(&key)?.pem(), key.serialize_pem()))
    }

    /// Loads an authority that signs certificates which are valid for `lifetime`.
    pub fn open(
        certificate_pem: &str,
        key_pem: &str,
        lifetime: Duration,
    ) -> Result<Self, LinkError> {
        let issuer = Issuer::from_ca_cert_pem(certificate_pem, KeyPair::from_pem(key_pem)?)?;
        Ok(Self { certificate_pem: certificate_pem.to_owned(), issuer, lifetime })
    }

    pub fn certificate_pem(&self) -> &str {
        &self.certificate_pem
    }

    pub fn lifetime(&self) -> Duration {
        self.lifetime
    }

    /// Returns a new key with its certificate, which also covers the DNS names in `aliases`.
    pub fn credentials(&self, peer: Peer, aliases: &[String]) -> Result<Credentials, LinkError> {
        let key = KeyPair::generate()?;
        Credentials::new(&self.certificate_pem, Some((self.sign(peer, aliases, &key)?, key)))
    }

    /// Signs the request's key for `peer`. Anything else in the request, such as a name, is
    /// ignored.
    pub(super) fn sign_request(
        &self,
        peer: Peer,
        request: &[u8],
    ) -> Result<CertificateDer<'static>, LinkError> {
        let request = CertificateSigningRequestParams::from_der(&request.into())?;
        self.sign(peer, &[], &request.public_key)
    }

    fn sign(
        &self,
        peer: Peer,
        aliases: &[String],
        key: &impl PublicKeyData,
    ) -> Result<CertificateDer<'static>, LinkError> {
        let mut parameters = CertificateParams::new([&[peer.dns_name()], aliases].concat())?;
        parameters.distinguished_name.push(DnType::CommonName, peer.dns_name());
        let now = SystemTime::now();
        parameters.not_before = now.checked_sub(CLOCK_SKEW).unwrap_or(now).into();
        parameters.not_after = now.checked_add(self.lifetime).unwrap_or(now).into();
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        Ok(parameters.signed_by(key, &self.issuer)?.into())
    }
}
