"""Chat templates: any template for plain text, behind a step that turns media items into markers."""

_MEDIA_TO_MARKERS = """\
{% set seen = namespace(images=0, audios=0, videos=0, messages=[]) %}
{% for turn in messages %}
  {% set text %}
    {% if turn['content'] is string %}
      {{- turn['content'] -}}
    {% else %}
      {% for item in turn['content'] %}
        {% if item['type'] == 'image' or 'image' in item or 'image_url' in item %}
          {% set seen.images = seen.images + 1 %}
          {{- 'Picture %d: ' % seen.images if add_vision_id else '' -}}
          {{- '<|vision_bos|><|IMAGE|><|vision_eos|>' -}}
        {% elif item['type'] == 'audio' or 'audio' in item or 'audio_url' in item %}
          {% set seen.audios = seen.audios + 1 %}
          {{- 'Audio %d: ' % seen.audios if add_audio_id else '' -}}
          {{- '<|audio_bos|><|AUDIO|><|audio_eos|>' -}}
        {% elif item['type'] == 'video' or 'video' in item %}
          {% set seen.videos = seen.videos + 1 %}
          {{- 'Video %d: ' % seen.videos if add_vision_id else '' -}}
          {{- '<|vision_bos|><|VIDEO|><|vision_eos|>' -}}
        {% elif 'text' in item %}
          {{- item['text'] -}}
        {% endif %}
      {% endfor %}
    {% endif %}
  {% endset %}
  {% set seen.messages = seen.messages + [dict(turn, content=text)] %}
{% endfor %}
{% set messages = seen.messages %}
"""

CHATML = """\
{% if messages and messages[0]['role'] != 'system' %}
  {% set messages = [{'role': 'system', 'content': 'You are a helpful assistant.'}] + messages %}
{% endif %}
{% for turn in messages %}
  {{- '<|im_start|>' ~ turn['role'] ~ '\\n' ~ turn['content'] ~ '<|im_end|>\\n' -}}
{% endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt else '' -}}
"""


def with_media(text_template: str) -> str:
    """Returns a template that replaces each media item with its markers, then applies `text_template`."""
    return _MEDIA_TO_MARKERS + text_template
