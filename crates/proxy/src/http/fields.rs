//! What a proxy reads in a message's header fields, and which of them it passes on (RFC 9110 7.6.1).

use super::Malformed;

/// These concern one connection, or are written afresh. So do all that start with `Proxy-`.
const NOT_PASSED_ON: [&str; 5] = ["connection", "keep-alive", "te", "upgrade", "host"];

pub(super) struct Fields<'a>(pub &'a [httparse::Header<'a>]);

impl Fields<'_> {
    pub fn has(&self, name: &str) -> bool {
        self.items(name).next().is_some()
    }

    /// The comma-separated items of every field with this name.
    pub fn items(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let named = self.0.iter().filter(move |field| field.name.eq_ignore_ascii_case(name));
        named.flat_map(|field| field.value.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
    }

    pub fn lists(&self, name: &str, item: &str) -> bool {
        self.items(name).any(|listed| listed.eq_ignore_ascii_case(item.as_bytes()))
    }

    pub fn content_length(&self) -> Result<Option<u64>, Malformed> {
        let mut lengths = self.items("content-length");
        let Some(first) = lengths.next() else { return Ok(None) };
        let is_plain = first.iter().all(u8::is_ascii_digit) && lengths.all(|other| other == first);
        let length = str::from_utf8(first).ok().filter(|_| is_plain).and_then(|digits| digits.parse().ok());
        length.map(Some).ok_or("Content-Length is not one number")
    }

    /// Writes the fields for the next hop, which is told that no other message follows, and ends the head.
    pub fn pass_on(&self, upgrade: bool, out: &mut Vec<u8>) {
        self.write_end_to_end(upgrade, out);
        out.extend(if upgrade { "Connection: Upgrade\r\n\r\n" } else { "Connection: close\r\n\r\n" }.bytes());
    }

    pub fn write_end_to_end(&self, upgrade: bool, out: &mut Vec<u8>) {
        let mut length = self.content_length().ok().flatten().filter(|_| !self.has("transfer-encoding"));
        for field in self.0 {
            // The fields that frame the body stay, whatever `Connection` lists.
            match field.name.to_ascii_lowercase().as_str() {
                "content-length" => {
                    out.extend(
                        length.take().map(|length| format!("{}: {length}\r\n", field.name)).unwrap_or_default().bytes(),
                    );
                    continue;
                }
                "transfer-encoding" => {}
                "upgrade" if upgrade => {}
                name if NOT_PASSED_ON.contains(&name) || name.starts_with("proxy-") => continue,
                name if self.lists("connection", name) => continue,
                _ => {}
            }
            let unfolded = field.value.iter().map(|&byte| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte });
            out.extend(field.name.bytes().chain(*b": ").chain(unfolded).chain(*b"\r\n"));
        }
    }
}
