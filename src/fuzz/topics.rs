//! Topics and patterns, against the rules written the slow and obvious way.

use verbline_fuzz::{Input, target};

use crate::proto::topic;
use crate::wire::name::Name;

target!(fuzz_topics, run: topics, seeds: 10_000, heap: 64 << 10);

fn part(input: &mut Input<'_>) -> String {
    match input.within(0..=31) {
        0..28 => input.pick(&["a", "a", "b", "ab", "é", "*", "*", ">"]).to_owned(),
        28 => input.pick(&["", "a*", ">>", "a b", "\u{a0}", "\u{85}", "\0"]).to_owned(),
        29 => "x".repeat(input.within(190..=201)),
        _ => String::from_utf8_lossy(input.bytes(8)).into_owned(),
    }
}

fn is_valid(text: &str, wildcards: bool) -> bool {
    let is_plain = |c: char| !(c.is_control() || c.is_whitespace() || c == '*' || c == '>');
    let is_word = |part: &str| !part.is_empty() && part.chars().all(is_plain);
    let parts: Vec<_> = text.split('.').collect();
    let is_wildcard = |place, part| part == "*" || (part == ">" && place + 1 == parts.len());
    let is_good = |(place, &part)| is_word(part) || (wildcards && is_wildcard(place, part));
    text.len() <= Name::MAX_LEN && parts.iter().enumerate().all(is_good)
}

fn selects(pattern: &[&str], topic: &[&str]) -> bool {
    match (pattern, topic) {
        ([], []) | ([">"], [_, ..]) => true,
        ([wanted, pattern @ ..], [part, topic @ ..]) => {
            (wanted == part || *wanted == "*") && selects(pattern, topic)
        }
        _ => false,
    }
}

fn topics(input: &mut Input<'_>) {
    let parts: Vec<_> = (0..input.within(0..=5)).map(|_| part(input)).collect();
    // Mostly the pattern's own parts, or few topics would match.
    let mut alike = Vec::new();
    for own in &parts {
        for _ in 0..input.pick(&[1, 1, 1, 1, 1, 1, 0, 2]) {
            let differs = own == "*" || own == ">" || input.one_in(8);
            alike.push(if differs { part(input) } else { own.clone() });
        }
    }
    let texts @ [pattern, name] = &[parts.join("."), alike.join(".")];
    for text in texts {
        for (parsed, wildcards) in [(topic::pattern(text), true), (topic::topic(text), false)] {
            let expected = is_valid(text, wildcards).then_some(&**text);
            assert_eq!(parsed.as_deref().ok(), expected, "{text:?}");
        }
    }
    let matched = topic::matches(pattern, name);
    if is_valid(pattern, true) && is_valid(name, false) {
        let [wanted, given] = texts.each_ref().map(|text| text.split('.').collect::<Vec<_>>());
        assert_eq!(matched, selects(&wanted, &given), "{pattern:?} and {name:?}");
    }
}
