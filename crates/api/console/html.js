// The template tag that views are written in. What is put into a template becomes text, and is never parsed as markup.

import htm from "htm";
import { h } from "preact";

export const html = htm.bind(h);
