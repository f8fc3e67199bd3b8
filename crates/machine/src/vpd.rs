//! A PCI function's vital product data.

/// The tags of the product's name and of its read-only fields.
const NAME: u8 = 0x82;
const READ_ONLY: u8 = 0x90;

/// A resource is its tag, its length in two bytes and its data. A field is two letters, its length and its data.
pub fn serial(mut vpd: &[u8]) -> Option<String> {
    while let [NAME, low, high, rest @ ..] = vpd {
        vpd = rest.get(u16::from_le_bytes([*low, *high]).into()..)?;
    }
    let [READ_ONLY, _, _, fields @ ..] = vpd else { return None };
    let mut fields = fields;
    // The checksum, RV, is the last field.
    while let [first, second, length, rest @ ..] = fields
        && [*first, *second] != *b"RV"
    {
        let data;
        (data, fields) = rest.split_at_checked((*length).into())?;
        if [*first, *second] == *b"SN" {
            let text = String::from_utf8_lossy(data);
            return Some(text.trim_matches([' ', '\0']).to_owned()).filter(|text| !text.is_empty());
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_serial_is_a_field_of_its_own_and_not_any_two_letters() {
        let vpd = b"\x82\x06\x00SN\x03abc\x90\x1b\x00PN\x05SN\x02xySN\x0aMT2315X01 RV\x01\x00\x78";
        assert_eq!(serial(vpd).as_deref(), Some("MT2315X01"));
        assert_eq!([&vpd[..26], &[0xff; 64], b"\x90\x04\x00RV\x00SN\x01x", b""].map(serial), [None, None, None, None]);
    }
}
