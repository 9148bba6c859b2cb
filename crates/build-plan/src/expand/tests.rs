use super::*;

const WORD: Syntax = Syntax::Word { escape: '\\' };

fn expanded(text: &str, syntax: Syntax) -> Result<String, String> {
    let lookup = |name: &str| match name {
        "a" => Some("one two".into()),
        "A" => Some("$A é".into()),
        "empty" => Some(String::new()),
        "path" => Some("/x/y.tar.gz".into()),
        "star" => Some("*é*".into()),
        "long" => Some("x".repeat(100_000)),
        _ => None,
    };
    expand(text, syntax, &lookup, &Budget::default()).map_err(|error| format!("{error:#}"))
}

#[test]
fn words_expand_as_in_docker() {
    for (word, expected) in [
        ("$a/${a}_$a_", "one two/one two_"),
        (r#"'$a' "$a" \$a"#, "$a one two $a"),
        (r#""\"\n\\\$" \n"#, r#""\n\$ n"#),
        ("5$ $1x $$", "5$ x "),
        ("${no:-${a}}|${empty:-x}|${empty-x}|${no-'}'}", "one two|x||}"),
        ("${a:+x}|${empty:+x}|${empty+x}|${no+x}|${a:?}", "x||x||one two"),
        (
            "${path#*/} ${path##*/} ${path%.*} ${path%%.*} ${path#z}",
            "x/y.tar.gz y.tar.gz /x/y.tar /x/y /x/y.tar.gz",
        ),
        (r"${path/./-} ${path//\//_} ${path/t*} ${star//\*/+}", "/x/y-tar.gz _x_y.tar.gz /x/y. +é+"),
        ("${a//[m-o]/.} ${a//[^]e-]} ${a#?*[ ]t} ${a/n*t*o/!} ${a//}", "..e tw. e wo o! one two"),
    ] {
        assert_eq!(expanded(word, WORD).unwrap(), expected, "{word}");
    }
    assert_eq!(expanded(r"c:\`$a", Syntax::Word { escape: '`' }).unwrap(), r"c:\$a");
    let document = expanded("'$a' \"\\$a\\n\" b\\\nc\n", Syntax::Document);
    assert_eq!(document.unwrap(), "'one two' \"$a\\n\" bc\n");
}

#[test]
fn broken_words_are_refused() {
    for (word, cause) in [
        ("'a", "never closed"),
        ("\"a", "never closed"),
        ("${a", "never closed"),
        ("${a:-b", "never closed"),
        ("${a#[b}", "never closed"),
        ("${}", "no name"),
        ("${a:1:2}", "may follow"),
        ("${empty:?say which}", "empty has no value (say which)"),
    ] {
        let error = expanded(word, WORD).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn in_an_argument_variables_are_replaced_and_all_else_stays() {
    for (text, expected) in [
        ("$A:${A}x:$B.", "$A é:$A éx:."),
        ("${B:-${A}!}|${A:-no}|${A:+yes}|${B:+no}", "$A é!|$A é|yes|"),
        (r"\$A 5$ $1 $(date) ${A ${} 'q' \n", r"$A 5$ $1 $(date) ${A ${} 'q' \n"),
        ("${A%x} ${B:-{x}} ${A:-{x}} ${B:-$A", "${A%x} {x} $A é ${B:-$A é"),
    ] {
        assert_eq!(expanded(text, Syntax::Argument).unwrap(), expected);
    }
}

#[test]
fn nesting_length_and_work_have_limits() {
    let nested = |depth| format!("{}x{}", "${B:-".repeat(depth), "}".repeat(depth));
    for syntax in [WORD, Syntax::Document, Syntax::Argument] {
        assert_eq!(expanded(&nested(MAX_DEPTH), syntax).unwrap(), "x");
        assert!(expanded(&nested(100_000), syntax).unwrap_err().contains("32 deep"));
        assert!(expanded(&"${long:+}".repeat(1000), syntax).unwrap_err().contains("32 MiB"));
    }
    for word in ["$long$long", "\"$long$long\"", "${long//x/$long}"] {
        assert!(expanded(word, WORD).unwrap_err().contains("128 KiB"), "{word}");
    }
    assert!(expanded("${long#*$long}", WORD).unwrap_err().contains("32 MiB"));
    assert_eq!(expanded("${long//x/y}", WORD).unwrap(), "y".repeat(100_000));
    assert_eq!(expanded("${long//x*x*y}", WORD).unwrap().len(), 100_000);
    assert_eq!(expanded("$long$long", Syntax::Document).unwrap().len(), 200_000);
}
