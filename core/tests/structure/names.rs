//! A family is named only in its own folder and in the table.

use bareverbs::Family;
use proc_macro2::TokenTree;

use crate::source::{self, Source, inside};

/// Each identifier or feature that names a family, outside that family's folder or file and
/// outside `tables`. Those are files, or the starts of paths.
pub fn strays(sources: &[Source], tables: &[&str]) -> Vec<String> {
    let mut found = Vec::new();
    for Source { path, tokens } in sources {
        if tables.iter().any(|table| path.starts_with(table)) {
            continue;
        }
        for name in Family::ALL.iter().map(|family| family.name()) {
            if !path.trim_end_matches(".rs").split('/').any(|part| part == name) {
                mentions(tokens, name, &mut |token| found.push(format!("{path}: {token}")));
            }
        }
    }
    found
}

fn mentions(tokens: &[TokenTree], name: &str, report: &mut dyn FnMut(&TokenTree)) {
    for token in tokens {
        let is_mention = match token {
            TokenTree::Ident(ident) => words(&ident.to_string()).contains(&words(name)),
            TokenTree::Literal(literal) => literal.to_string() == format!("{name:?}"),
            _ => false,
        };
        if is_mention {
            report(token);
        }
        mentions(&inside(token), name, report);
    }
}

/// `BnxtRe`, `BNXT_RE` and `bnxt_re` all become `_bnxt_re_`.
fn words(identifier: &str) -> String {
    let (mut words, mut last) = (String::from("_"), '_');
    for letter in identifier.chars() {
        if letter.is_uppercase() && (last.is_lowercase() || last.is_numeric()) {
            words.push('_');
        }
        words.push(letter.to_ascii_lowercase());
        last = letter;
    }
    words + "_"
}

#[test]
fn the_core_names_a_family_only_in_its_folder_and_in_the_table() {
    let strays = strays(&source::read("src"), &["families/mod.rs"]);
    assert!(strays.is_empty(), "ask for a property instead:\n{}", strays.join("\n"));
}

#[test]
fn a_variant_a_feature_and_another_familys_module_are_all_found() {
    let text = r#"
        /// As on mlx4.
        #[cfg(feature = "rxe")]
        fn proxes() { f(Family::BnxtRe, mthca::X, MLX4_ID) }
        #[cfg(test)]
        mod tests { use mlx4; }"#;
    assert_eq!(
        strays(&[Source::new("mthca/a.rs", text), Source::new("table.rs", text)], &["table.rs"]),
        ["mthca/a.rs: MLX4_ID", "mthca/a.rs: \"rxe\"", "mthca/a.rs: BnxtRe"]
    );
}
