use std::fmt::Display;
use std::io::{self, Write};

/// Unlike `print!`, it does not panic. A reader that has seen enough, such as `head`, is no error.
pub fn print(text: impl Display) -> io::Result<()> {
    match write!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}
