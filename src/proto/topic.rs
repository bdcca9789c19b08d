//! Dotted topics, and the patterns that select them.

use crate::wire::name::Name;

pub(crate) fn topic(text: &str) -> Result<Name, &'static str> {
    if text.contains(['*', '>']) {
        return Err("`*` and `>` belong in patterns only");
    }
    pattern(text)
}

pub(crate) fn pattern(text: &str) -> Result<Name, &'static str> {
    Name::check(text)?;
    let mut parts = text.split('.').peekable();
    while let Some(part) = parts.next() {
        match part {
            "" => return Err("a part between its dots is empty"),
            ">" if parts.peek().is_some() => return Err("`>` must be its last part"),
            "*" | ">" => {}
            _ if part.contains(['*', '>']) => return Err("`*` and `>` must be whole parts"),
            _ if part.contains(char::is_whitespace) => return Err("it has a space"),
            _ => {}
        }
    }
    Name::new(text)
}

/// `*` stands for one part, and `>` for one or more.
pub(crate) fn matches(pattern: &str, topic: &str) -> bool {
    let mut parts = topic.split('.');
    for wanted in pattern.split('.') {
        match (wanted, parts.next()) {
            (">", Some(_)) => return true,
            (_, Some(part)) if wanted == "*" || wanted == part => {}
            _ => return false,
        }
    }
    parts.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_stand_for_whole_parts() {
        let topics = ["a", "a.b", "a.bc", "a.b.c", "x.b"];
        let selected = |pattern| topics.map(|topic| u8::from(matches(pattern, topic)));
        assert_eq!(selected("a"), [1, 0, 0, 0, 0]);
        assert_eq!(selected("a.b"), [0, 1, 0, 0, 0]);
        assert_eq!(selected("a.*"), [0, 1, 1, 0, 0]);
        assert_eq!(selected("*.b"), [0, 1, 0, 0, 1]);
        assert_eq!(selected("a.>"), [0, 1, 1, 1, 0]);
        assert_eq!(selected(">"), [1; 5]);
    }

    #[test]
    fn malformed_names_are_refused() {
        for text in ["", ".", "a.", ".a", "a..b", "a.>.b", "a*", "a.b>", "a b", "a\n"] {
            assert!(pattern(text).is_err(), "{text:?}");
        }
        assert!(pattern("*.é.>").is_ok() && topic("é.1").is_ok());
        assert!(topic("a.*").is_err() && topic(&"a".repeat(201)).is_err());
    }
}
